"""FP8 checkpoints: which configs are understood, and their tensors seen as floats.

Every tool stores bytes and, in a tensor beside them, scales by which to multiply them. They differ
in that tensor's name, and in whether a scale covers a matrix, a row or a block.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from stretto.base.errors import ModelError
from stretto.formats.metadata import Metadata
from stretto.formats.model_file import Tensor
from stretto.formats.weights import FORMATS
from stretto.store.checkpoint import MODELOPT_CONFIG, Checkpoint
from stretto.store.stored_forms import FLOATS, read_bytes

_USUAL_BLOCK = (128, 128)
_MX_BLOCK = (1, 32)
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")
_REMEDY = "Stretto converts only FP8 and unquantised checkpoints, so use one of those or a GGUF"
_EXPONENT_TYPES = ("U8", "F8_E8M0")
_E8M0_BIAS = 127  # A scale that is stored as an exponent byte e stands for 2**(e - 127).
# Calibration for engines that round activations or the KV cache to FP8. Stretto does not.
_ACTIVATION_SCALES = ("input_scale", "input_scale_ub", "activation_scale", "output_scale")
_CACHE_SCALE = re.compile(r"\.(q|k|v|kv|prob)_scale$")


def _e4m3_levels() -> NDArray[np.float32]:
    exponents, mantissas = np.divmod(np.arange(128), 8)
    # Normal numbers have a leading 1, worth 8 in the mantissa. The 10 is bias 7 plus 3 bits.
    significands = np.where(exponents > 0, mantissas + 8.0, mantissas)
    levels = np.ldexp(significands, np.maximum(exponents, 1) - 10)
    levels[-1] = np.nan
    return np.concatenate([levels, -levels]).astype(np.float32)


# What each byte stands for. E5M2 is the upper byte of an f16.
_LEVELS = {
    "F8_E4M3": _e4m3_levels(),
    "F8_E5M2": (np.arange(256, dtype=np.uint16) << 8).view(np.float16).astype(np.float32),
}


@dataclass(frozen=True)
class Scheme:
    """What a checkpoint's config says about its scales."""

    blocks: tuple[tuple[int, int], ...] = (_USUAL_BLOCK,)  # rows and columns that may share one
    is_fbgemm: bool = False


def scheme_of(checkpoint: Checkpoint) -> Scheme:
    """Read the checkpoint's quantisation config, and refuse any that cannot be converted."""
    whole = checkpoint.json("config.json")
    configs = (
        whole.mapping("quantization_config"),
        whole.mapping("text_config").mapping("quantization_config"),
        whole.mapping("compression_config"),
        checkpoint.json(MODELOPT_CONFIG).mapping("quantization"),
    )
    config = next((each for each in configs if each.values), None)
    if config is None:
        return Scheme()
    match config.text("quant_method", "modelopt" if "quant_algo" in config else ""):
        case "fp8":
            return Scheme((_block(config, "weight_block_size"),))
        case "mxfp8":
            return Scheme((_MX_BLOCK,))
        case "fbgemm_fp8":
            return Scheme(is_fbgemm=True)
        case "modelopt":
            if config.get("quant_algo") not in _MODELOPT_ALGORITHMS:
                raise _refusal(config, "quant_algo")
            return Scheme()
        case "compressed-tensors":
            return _compressed_tensors(config)
        case "mxfp4" if whole.get("model_type") == "gpt_oss":  # Its blocks are copied as they are.
            return Scheme()
    raise _refusal(config, "quant_method")


def _refusal(config: Metadata, key: str) -> ModelError:
    return config.error(key, f"is {config.get(key)!r:.60}; {_REMEDY}")


def _block(config: Metadata, key: str) -> tuple[int, int]:
    sizes = config.items(key, int, []) or _USUAL_BLOCK
    if len(sizes) != 2 or min(sizes) < 1:
        raise config.error(key, "should be two positive integers")
    return sizes[0], sizes[1]


def _compressed_tensors(config: Metadata) -> Scheme:
    if config.get("transform_config"):  # The activations would have to be rotated as they run.
        raise _refusal(config, "transform_config")
    sparsity = config.mapping("sparsity_config")
    if sparsity.text("format", "dense") != "dense":
        raise _refusal(sparsity, "format")
    groups = config.mapping("config_groups")
    blocks = []
    for name in groups.values:
        weights = groups.mapping(name).mapping("weights")
        if not weights.values:
            continue
        if weights.get("type") != "float":
            raise _refusal(weights, "type")
        if weights.get("num_bits") != 8:
            raise _refusal(weights, "num_bits")
        if not weights.flag("symmetric", True):
            raise _refusal(weights, "symmetric")
        if weights.get("strategy") == "group":
            blocks.append((1, weights.integer("group_size")))
        else:
            blocks.append(_block(weights, "block_structure"))
    return Scheme(tuple(blocks))


@dataclass(frozen=True)
class Fp8(Tensor):
    """An FP8 matrix, or a stack of them, as F32. `offset` counts bytes of those floats."""

    codes: Tensor
    grid: Tensor  # the scales, as [matrix][row of blocks][column of blocks]
    block: tuple[int, int, int]  # how many matrices, rows and columns share a scale

    def read_into(self, buffer: NDArray[np.uint8]) -> None:
        first = self.offset // self.row_bytes
        codes = read_bytes(self.codes.slice(first, self.rows)).reshape(self.rows, self.columns)
        values = buffer[: self.size].view(np.float32).reshape(codes.shape)
        with np.errstate(all="ignore"):
            np.multiply(_LEVELS[self.codes.format.name][codes], self._scales(first), out=values)
        if not np.isfinite(values).all():
            raise ModelError(f"{self.path}: {self.name} has a weight that is not a finite number")

    def _scales(self, first: int) -> NDArray[np.float32]:
        """The scale of each value, in the rows from `first` on."""
        block_matrices, block_rows, block_columns = self.block
        matrices, rows = np.divmod(np.arange(first, first + self.rows), self.codes.shape[-2])
        grid_rows = matrices // block_matrices * self.grid.shape[1] + rows // block_rows
        lowest = int(grid_rows.min())
        stored = self.grid.slice(lowest, int(grid_rows.max()) + 1 - lowest)
        if stored.format.name in FLOATS:
            scales = stored.values()
        else:
            scales = np.exp2(read_bytes(stored) - np.float32(_E8M0_BIAS)).reshape(stored.shape)
        own_rows = scales.take(grid_rows - lowest, axis=0)
        return np.asarray(own_rows.take(np.arange(self.columns) // block_columns, axis=1))


def with_fp8_as_floats(tensors: Mapping[str, Tensor], scheme: Scheme) -> dict[str, Tensor]:
    """The tensors, with each FP8 one taking in its scales. Activations' scales are left out."""
    found = dict(tensors)
    for name, codes in tensors.items():
        if codes.format.name not in _LEVELS:
            continue
        stem = name.removesuffix(".weight")
        names = (f"{name}_scale_inv", f"{name}_scale", f"{name}_weight_scale", f"{stem}.scale")
        scales = next((tensors[each] for each in names if each in tensors), None)
        if scales is None:
            raise ModelError(f"{codes.path}: {name!r:.80} is FP8, but has no scales beside it")
        found[name] = _as_floats(codes, scales, scheme)
        found.pop(scales.name, None)
        for ending in _ACTIVATION_SCALES:
            found.pop(f"{stem}.{ending}", None)
            found.pop(f"{stem}_{ending}", None)
    if not any(isinstance(tensor, Fp8) for tensor in found.values()):
        return found
    return {name: tensor for name, tensor in found.items() if not _CACHE_SCALE.search(name)}


def _as_floats(codes: Tensor, scales: Tensor, scheme: Scheme) -> Fp8:
    is_readable = scales.format.name in FLOATS + _EXPONENT_TYPES
    if is_readable and len(codes.shape) in (2, 3) and 0 not in codes.shape:
        counts = _grid_shape(codes, scales, scheme)
        shape = (1, *codes.shape)[-3:]
        _, rows, columns = shape
        # A scale covers a block, the matrix, a row or a column, of one matrix or of all.
        for block_2d in (*scheme.blocks, (rows, columns), (1, columns), (rows, 1)):
            for block in ((1, *block_2d), (shape[0], *block_2d)):
                if counts == tuple(-(-size // n) for size, n in zip(shape, block, strict=True)):
                    grid = replace(scales, shape=counts)
                    f32 = FORMATS["F32"]
                    return Fp8(codes.name, codes.shape, f32, codes.file, 0, codes, grid, block)
    raise ModelError(
        f"{scales.path}: the scales {scales.name!r:.80}, {scales.format.name} of the shape "
        f"{scales.shape}, do not fit their weights of the shape {codes.shape}"
    )


def _grid_shape(codes: Tensor, scales: Tensor, scheme: Scheme) -> tuple[int, ...]:
    """The shape of the scales with one axis each for matrices, rows and columns, if it is known."""
    is_stack = len(codes.shape) == 3
    if math.prod(scales.shape) == 1:
        return (1, 1, 1)
    match scales.shape:
        case (count,):
            return (count, 1, 1) if is_stack else (1, count, 1)
        # ModelOpt gives the blocks' own axes a length of 1.
        case (rows, columns) | (rows, 1, columns, 1) if not is_stack:
            return (1, rows, columns)
        # FBGEMM's stacks lie as [input][output], but these scales have the outputs in the middle.
        case (count, outputs, 1) if scheme.is_fbgemm and codes.name.endswith("down_proj"):
            return (count, 1, outputs)
    return scales.shape
