"""What a family's `forward` builds its ops from: a config and the weights that go with it."""

from dataclasses import dataclass, replace

from stretto.formats.metadata import Metadata
from stretto.graph.ops import Op
from stretto.models.config import Config
from stretto.models.weights import Weights


@dataclass(frozen=True)
class Module:
    """A whole model, or one of its layers."""

    config: Config
    weights: Weights

    @property
    def metadata(self) -> Metadata:
        return self.config.metadata


@dataclass(frozen=True)
class Layer(Module):
    """One layer, with its own sizes and with tensor names that follow "blk.N."."""

    index: int

    def mark_input(self, x: Op) -> None:
        """Declare that this layer starts from `x`.

        The marks are where a model may be cut between devices, and where a drafter reads features.
        """
        x.mark_layer_input(self.index)


@dataclass(frozen=True)
class Model(Module):
    """A whole model: its embeddings, its layers and its output layer."""

    @property
    def vocabulary(self) -> int:
        return self.weights.tensor("token_embd.weight", None, self.config.hidden_size).rows

    def layer(self, index: int) -> Layer:
        return Layer(self.config.of_layer(index), self.weights.of_layer(index), index)

    def layers(self) -> list[Layer]:
        return [self.layer(index) for index in range(self.config.layers)]

    def mark_final_state(self, x: Op) -> None:
        """Declare that `x` leaves the last layer. The output layer counts as one more layer."""
        x.mark_layer_input(self.config.layers)

    def with_keys(self, changes: dict[str, object]) -> "Model":
        """The model that the file would hold if these keys had these values."""
        return replace(self, config=self.config.with_keys(changes))
