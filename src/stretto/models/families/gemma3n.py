"""Gemma 3n: the attention and per-layer embeddings of Gemma 4, on several residual streams.

AltUp runs each layer on one stream, and predicts and corrects the others. A row holds the streams
side by side. LAuReL is a low-rank branch beside attention. The first MLPs are sparse.
"""

import math
from functools import reduce
from statistics import NormalDist

import numpy as np

from stretto.formats.metadata import Metadata
from stretto.formats.model_file import Stack
from stretto.graph.ops import Concat, Elementwise, Linear, Op, Slice
from stretto.graph.streams import Blend, Moment, Moments
from stretto.models.config import MAX_LAYERS
from stretto.models.conversion.recipe import CheckpointType, Recipe, default_sizes
from stretto.models.conversion.steps import add_sliding_window
from stretto.models.families.gemma3 import gemma_recipe
from stretto.models.families.gemma4 import (
    SHARED_KV_LAYERS,
    SharedCaches,
    gated_layer_embedding,
    per_layer_embeddings,
)
from stretto.models.family import Family
from stretto.models.known_keys import KnownKeys
from stretto.models.layers import embed, linear, logits, norm, softcap
from stretto.models.module import Layer, Model, Module
from stretto.models.rope import scaled_rotations, unscaled_window_rotations

_WINDOW_PERIOD = 5
_LOGIT_CAP = 30.0  # The first published files do not state it.
_MAX_STREAMS = 16
_LEAST_MAGNITUDE = math.sqrt(1e-5)  # transformers' floor under a projection's root mean square
_SPARSITY = "activation_sparsity_scale"
# What transformers assumes for a model that has more layers than this.
_SPARSE_LAYERS = 10
_SPARSE_FRACTION = 0.95


class _AltUp:
    """The residual streams of a model, of which each layer reads only the active one."""

    def __init__(self, model: Model) -> None:
        self._size = model.config.hidden_size
        self._count = model.metadata.integer("altup.num_inputs", least=2, most=_MAX_STREAMS)
        self._active = model.metadata.integer("altup.active_idx", least=0, most=self._count - 1)

    def _stream(self, streams: Op, index: int) -> Op:
        return Slice(streams, index * self._size, self._size)

    def active(self, streams: Op) -> Op:
        return self._stream(streams, self._active)

    def _project(self, model: Model, name: str, inputs: list[Op], first: Op) -> list[Op]:
        """Each input through a matrix of its own, scaled to the magnitude of the first stream."""
        tensor = model.weights.tensor(f"{name}.weight", len(inputs), self._size, self._size)
        target = _magnitude(first)
        results = []
        for x, matrix in zip(inputs, Stack(tensor, len(inputs), 0, self._size), strict=True):
            y = Linear(x, matrix)
            magnitude = Elementwise("maximum", _magnitude(y), _LEAST_MAGNITUDE)
            results.append(y * Elementwise("divide", target, magnitude))
        return results

    def expand(self, model: Model, x: Op) -> Op:
        """The streams that an embedding starts."""
        return reduce(Concat, self._project(model, "altup_proj", [x] * (self._count - 1), x), x)

    def merge(self, model: Model, streams: Op) -> Op:
        """The mean of the streams, once all are projected to the space of the first."""
        first, *others = (self._stream(streams, index) for index in range(self._count))
        projected = self._project(model, "altup_unembd_proj", others, first)
        return sum(projected, first) * (1 / self._count)

    def _coefficients(self, layer: Layer, name: str, x: Op, count: int) -> Op:
        scaled = norm(layer, "altup_router_norm", x) * (1 / self._size)
        modalities = Elementwise("tanh", linear(layer, "altup_router", scaled, self._count))
        return linear(layer, name, modalities, count)

    def predict(self, layer: Layer, streams: Op) -> Op:
        mix = self._coefficients(layer, "altup_predict_coef", self.active(streams), self._count**2)
        return streams + Blend(mix, streams, parts=self._count)

    def correct(self, layer: Layer, predicted: Op, layer_input: Op, result: Op) -> Op:
        """Each stream gets its own multiple of what the layer changed in the active one."""
        gains = self._coefficients(layer, "altup_correct_coef", result, self._count) + 1.0
        return predicted + Blend(gains, result + layer_input * -1.0)

    def add_to_later_streams(self, streams: Op, x: Op) -> Op:
        all_but_first = np.array([0] + [1] * (self._count - 1), np.float32)
        return streams + Blend(all_but_first, x)


def _magnitude(x: Op) -> Op:
    return Slice(Moments(x), Moment.RMS, 1)


def forward(model: Model) -> Op:
    config = model.config
    altup = _AltUp(model)
    caches = SharedCaches(config.layers - _shared_kv_layers(model), {})
    cutoffs = _sparsity_cutoffs(model)
    full_rotations = scaled_rotations(model)
    window_rotations = unscaled_window_rotations(model, config.rotary_size)

    embedding = embed(model) * math.sqrt(config.hidden_size)
    layer_embeddings = per_layer_embeddings(model, embedding)
    if layer_embeddings is None:
        raise model.metadata.error("embedding_length_per_layer_input", "is missing or 0")
    streams = altup.expand(model, embedding)
    for layer, window in zip(model.layers(), config.sliding_windows(_WINDOW_PERIOD), strict=True):
        layer.mark_input(streams)
        streams = altup.predict(layer, streams)
        layer_input = altup.active(streams)
        y = norm(layer, "attn_norm", layer_input)
        attended = caches.attend(layer, y, window_rotations if window else full_rotations, window)
        x = layer_input + norm(layer, "post_attention_norm", attended)
        x = (x + _laurel(layer, y)) * math.sqrt(0.5)
        y = _sparse_feed_forward(layer, norm(layer, "ffn_norm", x), cutoffs[layer.index])
        x += norm(layer, "post_ffw_norm", y)
        streams = altup.correct(layer, streams, layer_input, x)
        scale = layer.weights.vector("altup_correct_scale.weight", config.hidden_size)
        y = gated_layer_embedding(layer, altup.active(streams) * scale, layer_embeddings)
        streams = altup.add_to_later_streams(streams, y)
    return softcap(model, logits(model, altup.merge(model, streams)), default=_LOGIT_CAP)


def _shared_kv_layers(model: Model) -> int:
    count = model.metadata.number(SHARED_KV_LAYERS, least=0)  # Older files store it as a float.
    if not count.is_integer() or count >= model.config.layers:
        problem = f"is {count:g}, which does not suit {model.config.layers} layers"
        raise model.metadata.error(SHARED_KV_LAYERS, problem)
    return int(count)


def _sparsity_cutoffs(model: Model) -> list[float]:
    """For each layer, the standard deviations above the mean from which a gate's values count."""
    cutoffs = model.metadata.numbers(_SPARSITY)
    if len(cutoffs) != model.config.layers or not all(each < math.inf for each in cutoffs):
        problem = f"does not give a cutoff for each of the {model.config.layers} layers"
        raise model.metadata.error(_SPARSITY, problem)
    return cutoffs


def _laurel(layer: Module, x: Op) -> Op:
    rank = layer.weights.tensor("laurel_l.weight", None, x.width).rows
    y = linear(layer, "laurel_r", linear(layer, "laurel_l", x, rank), x.width)
    return x + norm(layer, "laurel_post_norm", y)


def _sparse_feed_forward(layer: Module, x: Op, cutoff: float) -> Op:
    """The MLP, whose gate keeps only what exceeds the cutoff. At minus infinity it is dense."""
    size = layer.config.intermediate_size
    gate = linear(layer, "ffn_gate", x, size)
    if cutoff > -math.inf:
        weights = np.zeros(len(Moment), np.float32)
        weights[Moment.MEAN] = -1
        weights[Moment.DEVIATION] = -cutoff
        gate = Elementwise("maximum", gate + Blend(weights, Moments(gate), len(Moment)), 0.0)
    y = Elementwise("geglu", gate, linear(layer, "ffn_up", x, size))
    return linear(layer, "ffn_down", y, x.width)


def _recipe(architecture: str, config: Metadata) -> Recipe:
    layers = config.integer("num_hidden_layers", most=MAX_LAYERS)
    sizes = _intermediate_sizes(config, layers)
    recipe = gemma_recipe(architecture, config.with_values({"intermediate_size": max(sizes)}))
    add_sliding_window(recipe, config, lambda layer: (layer + 1) % _WINDOW_PERIOD != 0)
    recipe.metadata |= {
        "feed_forward_length": sizes,
        "embedding_length_per_layer_input": config.integer("hidden_size_per_layer_input"),
        "altup.active_idx": config.integer("altup_active_idx", least=0),
        "altup.num_inputs": config.integer("altup_num_inputs"),
        SHARED_KV_LAYERS: config.integer("num_kv_shared_layers", least=0),
        _SPARSITY: _cutoffs_of_fractions(config, layers),
    }
    recipe.renames = {
        r".*altup_projections\.(\d+)\.weight": r"=altup_proj.weight#\1",
        r".*altup_unembed_projections\.(\d+)\.weight": r"=altup_unembd_proj.weight#\1",
        r"correct_output_scale$": "correct_output_scale.weight",
    }
    # The tokens of images and sound have no rows there, and transformers gives them the first.
    recipe.short_tables = ("per_layer_token_embd.weight",)
    if not config.flag("altup_correct_scale", False):
        recipe.transforms["altup_correct_scale.weight"] = np.ones_like
    return recipe


def _intermediate_sizes(config: Metadata, layers: int) -> list[int]:
    if not isinstance(config.get("intermediate_size"), list):
        return [config.integer("intermediate_size")] * layers
    sizes = config.items("intermediate_size", int)
    if len(sizes) != layers or not all(0 < size < 2**31 for size in sizes):
        raise config.error("intermediate_size", f"does not give the sizes of {layers} layers")
    return sizes


def _cutoffs_of_fractions(config: Metadata, layers: int) -> list[float]:
    """A config says what fraction of a normally distributed gate each layer cuts off."""
    key = "activation_sparsity_pattern"
    sparse_layers = _SPARSE_LAYERS if layers > _SPARSE_LAYERS else 0
    fractions = [_SPARSE_FRACTION] * sparse_layers + [0.0] * (layers - sparse_layers)
    if key in config:
        fractions = config.numbers(key)
    if len(fractions) != layers or not all(0 <= each < 1 for each in fractions):
        raise config.error(key, f"does not give a fraction below 1 for each of {layers} layers")
    return [NormalDist().inv_cdf(each) if each else -math.inf for each in fractions]


_DEFAULTS = {
    **default_sizes(layers=35, hidden=2048, intermediate=16384, heads=8, context=32_768),
    "num_key_value_heads": 2,
    "head_dim": 256,
    "rope_theta": 1e6,
    "sliding_window": 512,
    "final_logit_softcapping": _LOGIT_CAP,
    "hidden_size_per_layer_input": 256,
    "altup_active_idx": 0,
    "altup_correct_scale": True,
    "altup_num_inputs": 4,
    "num_kv_shared_layers": 15,
}
_CONFIG_KEYS = KnownKeys(
    harmless=(
        # Training.
        "altup_coef_clip",
        "altup_lr_multiplier",
        # The tensors show these.
        "laurel_rank",
        "vocab_size_per_layer_input",
        # Published configs have it, but this family's scores have no scale.
        "query_pre_attn_scalar",
    )
)

GEMMA3N = Family(
    architecture="gemma3n",
    forward=forward,
    checkpoints={"gemma3n_text": CheckpointType(_recipe, _DEFAULTS, _CONFIG_KEYS)},
    # llama.cpp never quantises the matrices of AltUp and LAuReL either.
    unquantised=(".*(altup|laurel).*",),
)
