"""The format that a conversion gives each tensor, and what a quantised source makes that cost."""

import logging
import math
from collections.abc import Mapping

from stretto.base.errors import InputError
from stretto.formats.blocks import BlockFormat, WeightFormat
from stretto.formats.model_file import INDICES
from stretto.formats.weights import FORMATS
from stretto.models.family import find_family
from stretto.quantisers.mixes import Traits, formats_for
from stretto.quantisers.searches import SEARCHES
from stretto.store.conversion import Conversion

log = logging.getLogger(__name__)


def chosen_formats(
    conversion: Conversion, type: str, *, is_weighted: bool
) -> dict[str, WeightFormat]:
    architecture = conversion.keys.text("general.architecture")
    keys = conversion.keys.under(architecture)
    family = find_family(architecture)

    def greatest(key: str) -> int:
        """Some keys have a number for each layer."""
        value = keys.get(key)
        return max(keys.items(key, int), default=0) if isinstance(value, list) else int(value or 0)

    heads = greatest("attention.head_count")
    traits = Traits(
        layers=greatest("block_count"),
        heads_per_kv_head=heads // (greatest("attention.head_count_kv") or heads or 1),
        experts=greatest("expert_count"),
        unquantised=family.unquantised if family else (),
        is_weighted=is_weighted,
    )
    chosen = formats_for(type, conversion.shapes, traits)
    if conversion.source and conversion.source.quantisation == type:
        # Programs differ in their mixes, and a change of mix would only add a second rounding.
        stored = ((name, tensor.format.name) for name, tensor in conversion.source.tensors.items())
        chosen |= {name: format for name, format in stored if format in SEARCHES}
    return {
        name: FORMATS.get(output.fixed_format or chosen[name], INDICES)
        for name, output in conversion.outputs.items()
    }


def copied_blocks(conversion: Conversion, formats: Mapping[str, WeightFormat]) -> list[str]:
    """The quantised tensors that have their format already, and so are not rounded again."""
    return [
        name
        for name, output in conversion.outputs.items()
        if isinstance(formats[name], BlockFormat)
        and output.is_copied(output.pieces[0], formats[name])
    ]


def check_weighing_has_effect(conversion: Conversion, type: str) -> None:
    """A tensor that has its format already is copied, whatever its columns' importance is."""
    formats = chosen_formats(conversion, type, is_weighted=True)
    quantised = {
        name
        for name, output in conversion.outputs.items()
        if isinstance(formats[name], BlockFormat) and not output.fixed_format
    }
    copied = len(quantised.intersection(copied_blocks(conversion, formats)))
    if not copied:
        return
    remedy = "convert from the safetensors, or from an F16 or BF16 file"
    if copied == len(quantised):
        raise InputError(
            f"{conversion.name} is {type} already, so --calibration and --imatrix cannot improve "
            f"it; {remedy}"
        )
    log.warning(
        "%d of the %d quantised tensors of %s have their format already, so --calibration and "
        "--imatrix do not improve them. If you can, %s",
        copied,
        len(quantised),
        conversion.name,
        remedy,
    )


def warn_of_requantising(conversion: Conversion, type: str) -> None:
    """Say what it costs to start from a quantised file. The errors of both roundings add up."""
    if not conversion.source:
        return
    formats = chosen_formats(conversion, type, is_weighted=False)
    direct = 0.0
    repeated = 0.0
    for name, tensor in conversion.source.tensors.items():
        output = conversion.outputs[name]
        if output.fixed_format:
            continue
        count = math.prod(tensor.shape)
        direct += count * _squared_error(formats[name])
        if not output.is_copied(tensor, formats[name]):
            repeated += count * _squared_error(tensor.format)
    if not repeated:
        return
    if repeated > 2 * direct:
        cost = "the new file will be larger, but no more accurate"
    else:
        share = max(0.01, repeated / direct)
        cost = f"the new file will have about {share:.0%} more squared error than it need have"
    log.warning(
        "%s is already quantised, as %s, and what that lost does not come back: %s. "
        "If you can, convert from the safetensors, or from an F16 or BF16 file",
        conversion.name,
        conversion.source.quantisation,
        cost,
    )


def _squared_error(format: WeightFormat) -> float:
    """Up to a constant factor: each further bit for a weight halves its error."""
    return 4 ** (-8 * format.size / format.length) if isinstance(format, BlockFormat) else 0.0
