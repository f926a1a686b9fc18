"""A loaded model's LoRA adapters, and the scale that a request gives each of them."""

import struct
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from stretto.base.errors import InputError
from stretto.base.lora import AdapterSettings

Scales: TypeAlias = tuple[float, ...]  # one for each of the model's adapters, in the order of ids


class Adapters:
    """`defaults` are the scales of a request that gives none. Any thread may replace them."""

    def __init__(self, settings: AdapterSettings, digests: Sequence[bytes]) -> None:
        self.choices = settings.choices
        self.names = settings.adapter_names
        self._digests = digests
        is_off = settings.lora_init_without_apply
        self.defaults: Scales = tuple(0.0 if is_off else each.scale for each in self.choices)

    def alone(self, name: str) -> Scales:
        """Only the named adapter, at the scale of its flag. A scale of 0 there counts as 1."""
        numbers = {each.lower(): number for number, each in enumerate(self.names)}
        if name.lower() not in numbers:
            raise InputError(f"there is no adapter {name!r:.80}; {self._listed}", "lora")
        number = numbers[name.lower()]
        return self.scales([(number, self.choices[number].scale or 1.0)])

    def scales(self, given: Iterable[tuple[int, float]]) -> Scales:
        """From pairs of an id and a scale. An adapter that is left out gets 0, as in llama.cpp."""
        scales = [0.0] * len(self.choices)
        for number, scale in given:
            if not 0 <= number < len(scales):
                raise InputError(
                    f"there is no adapter with the id {number}; {self._listed}", "lora"
                )
            scales[number] = scale
        return tuple(scales)

    @property
    def _listed(self) -> str:
        if not self.names:
            return "load one with --lora"
        return "the model has " + ", ".join(f"{n} ({name})" for n, name in enumerate(self.names))

    def key(self, scales: Scales) -> bytes:
        """What these scales add to the keys of KV pages. The model by itself adds nothing."""
        pairs = zip(self._digests, scales, strict=True)
        return b"".join(
            b"\0" + digest + struct.pack("<f", scale) for digest, scale in pairs if scale
        )


NO_ADAPTERS = Adapters(AdapterSettings(), ())
