"""Other servers' names for GPUs, and llama-server's ways to split a model among them."""

import re
from dataclasses import dataclass, field
from functools import cache

import click

from stretto.cli.migration.words import Given

_GPU = re.compile(r"(?i)(?:cuda|hip|rocm|vulkan|metal|mtl|sycl|auto(?=:)):?([0-9]{0,3})")


@cache
def hardware_gpus() -> int:
    """They are gpu:0 and up, since software adapters are listed last."""
    from stretto.planning.devices import hardware_gpu_count

    return hardware_gpu_count()


@dataclass
class Placer:
    """Rewrites the flags that name devices. `chosen` has them under the names of parameters."""

    chosen: dict[str, list[Given]]
    idle: dict[str, str]
    notices: list[str]
    _visible: list[int] | None = field(default=None, init=False)

    def place(self) -> None:
        visible = self._take("--visible")
        if visible and re.fullmatch(r"([0-9]{1,3}(, ?[0-9]{1,3})*|-1)?", visible.value or ""):
            self._visible = [int(n) for n in re.findall(r"(?<!-)\b[0-9]+", visible.value or "")]
        elif visible:
            self.idle[visible.origin] = "GPUs are chosen by number; use --device"
        mode, shares, main = map(self._take, ("--split-mode", "--tensor-split", "--main-gpu"))
        if "target_devices" not in self.chosen:
            self._spread(mode, shares, main, visible)
        else:
            self._split(mode, shares)
        layers = self.chosen.get("n_gpu_layers", [])[-1:] * ("target_devices" in self.chosen)
        if layers and re.fullmatch(r"99|[1-9][0-9]{2,}", layers[0].value or ""):  # a habit for all
            self._set("--n-gpu-layers", "all", layers[0])
        elif layers and (layers[0].value or "").isdecimal():
            cause = self.chosen["target_devices"][-1].origin
            raise click.UsageError(
                f"{layers[0].origin} {layers[0].value} contradicts {cause}, which spreads all "
                "layers; use -ngl all, or one device"
            )
        for name in ("device", "target_devices", "draft_device"):
            if given := self._take(name):
                named = ",".join(self._ours(each.strip()) for each in _items(given))
                self._set(given.flag, named, given, name)

    def _take(self, name: str) -> Given | None:
        return self.chosen.pop(name)[-1] if name in self.chosen else None

    def _set(self, flag: str, value: str, cause: Given, name: str = "") -> None:
        self.chosen[name or flag[2:].replace("-", "_")] = [Given(flag, value, cause.origin)]

    def _count(self) -> int:
        count = hardware_gpus()
        return count if self._visible is None else min(count, len(self._visible))

    def _spread(
        self, mode: Given | None, shares: Given | None, main: Given | None, visible: Given | None
    ) -> None:
        device, is_whole = self._take("device"), bool(mode and _word(mode) == "none")
        layers = self.chosen.get("n_gpu_layers")
        cause = device or shares or mode or main or (visible if self._visible is not None else None)
        names = _items(device) if device else []
        if not (device or (layers and layers[-1].value == "0")):
            names = [f"CUDA{n}" for n in range(self._count() if shares or mode else 0)]
        weights = _weights(shares) if shares and not is_whole else []
        if any(weights[: len(names)]):
            names = [name for name, weight in zip(names, weights, strict=False) if weight]
            weights = [weight for weight in weights if weight][: len(names)]
        if cause and len(names) > 1 and not is_whole:
            self._set("--target-devices", ",".join(names), cause)
            listed = ",".join(f"{weight:g}" for weight in weights)
            self._split(mode, shares and Given(shares.flag, listed, shares.origin))
            if main:
                self.idle[main.origin] = "the model is split"
            return
        self.idle |= {g.origin: "one device holds the model" for g in (mode, shares) if g}
        number = int(main.value or 0) if main and (not weights or not names) else 0
        if cause and names and (device or weights):
            self._set("--device", names[number if 0 <= number < len(names) else 0], cause)
        elif cause and not (layers and layers[-1].value == "0"):
            if self._visible == []:
                self._set("--device", "cpu", cause)
            elif number > 0 or (self._visible and self._visible[0]):  # Else `auto` takes it.
                self._set("--device", f"CUDA{max(number, 0)}", cause)

    def _split(self, mode: Given | None, shares: Given | None) -> None:
        if mode and _word(mode) == "none":
            raise click.UsageError(f"{mode.origin} none contradicts --target-devices; drop one")
        kind = mode and _word(mode).replace("row", "tensor")
        for name, cause, value in (
            ("target_split_mode", mode, kind),
            ("target_layer_split", shares, shares and shares.value),
        ):
            if cause and value:
                if (other := self._take(name)) and other.value != value:
                    raise click.UsageError(f"{cause.origin} contradicts {other.origin}; drop one")
                self._set(f"--{name.replace('_', '-')}", value, cause)

    def _ours(self, name: str) -> str:
        if not (match := _GPU.fullmatch(name)):
            return "cpu" if name.lower() == "none" else name
        number = int(match[1] or 0)
        if not self._count():
            self.notices.append(f"there is no hardware GPU, so the CPU stands in for {name}")
            return "cpu"
        if self._visible is not None:
            if number >= len(self._visible):
                raise click.UsageError(f"{name} is not among the visible devices; list it there")
            number = self._visible[number]
        self.notices.append(f"{name} is gpu:{number} (see --list-devices)")
        return f"gpu:{number}"


def _word(given: Given) -> str:
    return (given.value or "").lower()


def _items(given: Given) -> list[str]:
    return (given.value or "").split(",")


def _weights(given: Given) -> list[float]:
    parts = re.split(r"[,/]", given.value or "")
    if not all(re.fullmatch(r" *([0-9]+\.?[0-9]*|\.[0-9]+) *", part) for part in parts):
        raise click.UsageError(f"{given.origin} takes proportions, as in 3,1")
    return [float(part) for part in parts]
