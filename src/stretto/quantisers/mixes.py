"""Which format each tensor gets in a file of some type.

A type such as Q4_K_M is a mix: most matrices have one format, and the sensitive ones have more
bits. The mixes start from those of llama.cpp, so a type has the size that users know. Some then
trade bits between matrices, and never grow by that.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from stretto.formats.weights import FORMATS

Shape: TypeAlias = tuple[int, ...]

FLOAT_TYPES = ("F16", "BF16", "F32")
PLAIN_TYPES = ("Q8_0", "Q4_0")  # Their layers have a single format.
# The format of most matrices in each mix.
_MIXES = {
    "Q2_K": "Q2_K",
    "Q3_K_M": "Q3_K",
    "Q4_K_S": "Q4_K",
    "Q4_K_M": "Q4_K",
    "Q5_K_M": "Q5_K",
    "Q6_K": "Q6_K",
    "IQ4_XS": "IQ4_XS",
}
TYPES = (*PLAIN_TYPES, *_MIXES, *FLOAT_TYPES)

# For a width that is no multiple of 256: a format with blocks of 32, and at least as many bits.
_FALLBACKS = {
    "Q2_K": "Q4_0",
    "Q3_K": "Q4_0",
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
    "IQ4_XS": "IQ4_NL",
}
# Routers, convolutions, norms, positions and whatever is no weight matrix are never quantised.
_KEPT_AS_F32 = re.compile(
    r"_inp\b|_inp_shexp|conv1d|\.conv\.|norm|position_embd|token_types|^cls\.|_ape\b|hc_\w*fn|(?<!\.weight)$"
)
# These small matrices steer every layer, or choose what attention sees.
_F16_IN_MIXES = re.compile(r"per_layer_model_proj|indexer\.[qk]_proj")
_IN_LAYER = re.compile(r"blk\.(\d{1,9})\.(.*)\.weight")
_VALUES = ("attn_v", "attn_qkv", "attn_kv_b")
_EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
_LAYERS_AT_70B = 80
_HEAD = "head"  # the role of the output layer, or of an embedding table that serves as one


@dataclass(frozen=True)
class _Trade:
    """Some matrices give up bits, and the bytes that this frees go to others.

    Roles are patterns. Each pair of formats is the one before the trade and the one after it.
    """

    giving_roles: str
    giving_formats: tuple[str, str]
    taking_roles: tuple[str, ...]  # the most sensitive first
    taking_formats: tuple[str, str]


# Each further bit removes three quarters of the squared error that is left. So a sixth bit is worth
# less than a fifth one in a similar matrix, and far less than a third one in any.
_TRADES = {
    "Q2_K": _Trade(
        giving_roles=_HEAD,
        giving_formats=("Q6_K", "Q5_K"),
        taking_roles=("ffn_up.*", "ffn_gate.*", "attn_[qk]"),
        taking_formats=("Q2_K", "Q3_K"),
    ),
    "Q4_K_M": _Trade(
        giving_roles="|".join((*_VALUES, "ffn_down.*")),
        giving_formats=("Q6_K", "Q5_K"),
        taking_roles=(*_VALUES, "ffn_down.*"),
        taking_formats=("Q4_K", "Q5_K"),
    ),
}


@dataclass(frozen=True)
class Traits:
    """What a mix depends on, besides the names and shapes of the tensors."""

    layers: int
    heads_per_kv_head: int = 1
    experts: int = 0
    unquantised: tuple[str, ...] = ()  # patterns of the matrices that are F16 in place of blocks
    is_weighted: bool = False  # whether the columns' importance is known


def is_quantisable(name: str, shape: Shape) -> bool:
    return len(shape) > 1 and not _KEPT_AS_F32.search(name)


def formats_for(type: str, shapes: Mapping[str, Shape], traits: Traits) -> dict[str, str]:
    """The name of each tensor's format."""
    mix = _Mix(type, shapes, traits)
    formats = {name: mix.format_of(name, shape) for name, shape in shapes.items()}
    if type in _TRADES:
        formats |= _traded(_TRADES[type], formats, shapes, traits.layers)
    return formats


def _traded(
    trade: _Trade, formats: Mapping[str, str], shapes: Mapping[str, Shape], layers: int
) -> dict[str, str]:
    """The formats that a trade changes. The layers nearest to either end take first."""
    heads = _heads_of(shapes)

    def matrices(roles: str, format: str) -> list[str]:
        return [
            name
            for name in shapes
            if formats[name] == format
            and re.fullmatch(roles, _HEAD if name in heads else _layer_and_role(name)[1])
        ]

    def growth(name: str, change: tuple[str, str]) -> int:
        before, after = (FORMATS[each] for each in change)
        return math.prod(shapes[name]) // before.length * (after.size - before.size)

    def depth(name: str) -> tuple[int, int]:
        layer, _ = _layer_and_role(name)
        return min(layer, layers - 1 - layer), layer

    givers = matrices(trade.giving_roles, trade.giving_formats[0])
    spare = -sum(growth(name, trade.giving_formats) for name in givers)
    taken = {}
    for roles in trade.taking_roles:
        for name in sorted(matrices(roles, trade.taking_formats[0]), key=depth):
            cost = growth(name, trade.taking_formats)
            if cost <= spare:
                spare -= cost
                taken[name] = trade.taking_formats[1]
    return taken | dict.fromkeys(givers, trade.giving_formats[1]) if taken else {}


def _heads_of(shapes: Mapping[str, Shape]) -> tuple[str, ...]:
    return ("output.weight",) if "output.weight" in shapes else _EMBEDDINGS


def _layer_and_role(name: str) -> tuple[int, str]:
    match = _IN_LAYER.fullmatch(name)
    return (int(match[1]), match[2]) if match else (0, name)


def _is_favoured(number: int, count: int) -> bool:
    """Whether a layer is in the first or the last eighth, or is every third between them."""
    eighth = count // 8
    return number < eighth or number >= 7 * count // 8 or (number - eighth) % 3 == 2


class _Mix:
    def __init__(self, type: str, shapes: Mapping[str, Shape], traits: Traits) -> None:
        self._type = type
        self._traits = traits
        self._heads = _heads_of(shapes)
        # In a hybrid model, only some layers have attention.
        self._value_layers = sorted(
            layer for layer, role in map(_layer_and_role, shapes) if role in _VALUES
        )

    def format_of(self, name: str, shape: Shape) -> str:
        if not is_quantisable(name, shape):
            return "F32"
        if self._type in FLOAT_TYPES:
            return self._type
        if any(re.fullmatch(pattern, name) for pattern in self._traits.unquantised):
            return "F16"
        wanted = self._wanted(name)
        choices = (wanted, _FALLBACKS.get(wanted, wanted), "F16")
        return next(each for each in choices if shape[-1] % FORMATS[each].length == 0)

    def _wanted(self, name: str) -> str:
        if self._type in PLAIN_TYPES:
            # Four bits cost the output layer far more accuracy than they cost any other.
            return "Q8_0" if name in ("token_embd.weight", "output.weight") else self._type
        if name in self._heads:
            return "Q6_K"
        if _F16_IN_MIXES.search(name):
            return "F16"
        return self._raised(*_layer_and_role(name)) or _MIXES[self._type]

    def _raised(self, layer: int, role: str) -> str | None:
        """The format of a layer's matrix, if it is not the usual one."""
        # With eight experts, as in Mixtral, attention is a small part of the file.
        has_eight_experts = self._traits.experts == 8
        if has_eight_experts and role in (*_VALUES, "attn_k"):
            return "Q8_0"
        if role in _VALUES:
            return self._of_values(self._value_layers.index(layer))
        if role.startswith("ffn_down"):
            return self._of_down(layer)
        if role != "attn_output" or self._type == "Q6_K":
            return None
        return "Q5_K" if has_eight_experts else {"Q2_K": "Q3_K", "Q3_K_M": "Q4_K"}.get(self._type)

    def _of_values(self, number: int) -> str | None:
        traits = self._traits
        is_small = traits.heads_per_kv_head >= 4
        if self._type in ("Q4_K_M", "Q5_K_M") and _is_favoured(number, len(self._value_layers)):
            return "Q6_K"
        if traits.layers == _LAYERS_AT_70B and is_small and self._type != "Q6_K":
            return "Q5_K"
        match self._type:
            case "Q2_K":
                return "Q4_K" if is_small else "Q3_K"
            case "Q3_K_M":
                return "Q5_K" if number < 2 else "Q4_K"
            case "Q4_K_S" if number < 4:
                return "Q5_K"
            case "IQ4_XS" if is_small:
                return "Q5_K"
        return None

    def _of_down(self, layer: int) -> str | None:
        layers = self._traits.layers
        is_early = layer < layers // 8
        match self._type:
            case "Q2_K":
                return "Q3_K"
            case "Q3_K_M":
                return "Q5_K" if layer < layers // 16 else "Q4_K"
            case "Q4_K_M" | "Q5_K_M" if _is_favoured(layer, layers):
                return "Q6_K"
            case "Q4_K_S" if is_early:
                return "Q5_K"
            case "IQ4_XS" if is_early and not self._traits.is_weighted:
                return "Q5_K"
        return None
