"""Published models, cut down to a few layers, for agreement.py.

Each module here defines `MODELS`, a dictionary from a name to a `Model`. Widths, head sizes and
metadata are the published ones. A module says what it reduces, such as the number of experts.
"""

import importlib
import pkgutil
from dataclasses import dataclass, field, replace

VOCABULARY = 512  # tokens, in every model
QUERY_GAIN = 1.5  # the deviation of queries, and so of attention's scores


@dataclass(frozen=True)
class Random:
    """A normally distributed tensor, for where agreement.py's usual distribution does not suit."""

    shape: tuple[int, ...]
    mean: float = 0.0
    deviation: float = 1.0


@dataclass(frozen=True)
class Model:
    """A tensor is given as a shape in NumPy's order, as a `Random`, or as an array.

    ".weight" is added to a tensor's name, unless the name has a suffix or ends with a full stop.
    """

    architecture: str
    metadata: dict  # the keys under the architecture's name, without `block_count`
    layers: list[dict]  # the tensors of each layer
    tensors: dict  # outside the layers
    # Changes that Stretto alone is given, each of which must make the comparison fail. A change
    # maps keys to wrong values, or a key or a tensor's name to None, which removes it.
    faults: dict[str, dict] = field(default_factory=dict)
    tokens: int = 96  # Logits are compared on the second half of these.
    compared_rows: int = 0  # If it is given, only so many of the last rows are compared.

    def changed(self, changes):
        def kept(entries):
            return {name: value for name, value in entries.items() if name not in removed}

        removed = {name for name, value in changes.items() if value is None}
        return replace(
            self,
            metadata=kept(self.metadata | changes),
            layers=[kept(layer) for layer in self.layers],
            tensors=kept(self.tensors),
        )


def all_models():
    models = {}
    for entry in pkgutil.iter_modules(__path__):
        models |= importlib.import_module(f"{__name__}.{entry.name}").MODELS
    return models


def sizes(*, hidden, intermediate, heads, kv_heads, head_size, context):
    """The keys that nearly every architecture has, apart from its epsilon and its RoPE."""
    return {
        "context_length": context,
        "embedding_length": hidden,
        "feed_forward_length": intermediate,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
    }


def ends(hidden, *, tied=False):
    """The embedding table, the final norm and the LM head."""
    tensors = {"token_embd": (VOCABULARY, hidden), "output_norm": (hidden,)}
    if not tied:
        tensors["output"] = (VOCABULARY, hidden)
    return tensors


def norms(size, *names):
    return dict.fromkeys(names, (size,))


def attention(hidden, heads, kv_heads, head_size, *, biases=False):
    widths = {
        "attn_q": heads * head_size,
        "attn_k": kv_heads * head_size,
        "attn_v": kv_heads * head_size,
    }
    tensors = {name: (width, hidden) for name, width in widths.items()}
    if biases:
        tensors |= {f"{name}.bias": (width,) for name, width in widths.items()}
    return tensors | {"attn_output": (hidden, heads * head_size)}


def feed_forward(hidden, intermediate, suffix=""):
    return {
        f"ffn_gate{suffix}": (intermediate, hidden),
        f"ffn_up{suffix}": (intermediate, hidden),
        f"ffn_down{suffix}": (hidden, intermediate),
    }


def experts(hidden, intermediate, count):
    """The router and the routed experts."""
    matrices = feed_forward(hidden, intermediate, "_exps")
    stacks = {name: (count, *shape) for name, shape in matrices.items()}
    return stacks | {"ffn_gate_inp": (count, hidden)}
