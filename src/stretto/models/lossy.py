"""The options that trade accuracy for memory or speed, applied to any family's ops."""

from dataclasses import dataclass, field, replace

from stretto.base.errors import InputError
from stretto.formats.caches import F16, RUN, CacheFormat
from stretto.graph.attention import Attention, KeyValues
from stretto.graph.cache_kinds import TAIL
from stretto.graph.experts import ExpertPruning
from stretto.graph.ops import Op
from stretto.graph.program import rewritten


@dataclass(frozen=True)
class Lossy:
    """Expert pruning, the formats of a quantised KV cache, and the window of `--fa-window`."""

    pruning: ExpertPruning = field(default_factory=ExpertPruning)
    keys: CacheFormat = F16
    values: CacheFormat = F16
    window: int | None = None

    def applied(self, logits: Op) -> Op:
        """The model's ops with these options. Pruning is applied where the router is built."""
        is_plain = self.keys.is_float and self.values.is_float and not self.window
        return logits if is_plain else rewritten(logits, self._changed)

    def _changed(self, op: Op) -> Op:
        if isinstance(op, Attention) and op.cache.window is None:
            return replace(op, lossy_window=self.window)
        if not isinstance(op, KeyValues):
            return op
        if op.window and op.window <= TAIL.POSITIONS + 1:
            return op  # The whole window lies in the f16 tail, so quantising would save nothing.
        if isinstance(op.values, Op):
            return replace(op, key_format=self.keys, value_format=self.values)
        suits_latent = self.keys.sketches == 1 and op.key_size % RUN == op.values % RUN == 0
        if not (self.keys.is_float or suits_latent):
            raise InputError(
                f"this model's latent keys of {op.key_size} are its values too, and cannot be "
                f"cached as {self.keys.name}; choose another --cache-type-k",
                "cache_type_k",
            )
        return replace(op, key_format=self.keys, value_format=self.keys)


LOSSLESS = Lossy()
