"""Translates other servers' names for GPUs, and llama-server's flags for splitting a model.

llama-server places a model with --device, --split-mode, --tensor-split and --main-gpu, and counts
only the GPUs that CUDA_VISIBLE_DEVICES lists. The result here is either --device, for one device,
or --target-devices with its mode and proportions.
"""

import re
from functools import cache

import click

from stretto.compat.flags.parser import Argument
from stretto.compat.flags.table import VISIBLE_DEVICES
from stretto.compat.flags.translation import Translation

# As in CUDA0, hip:1, auto:0 and Metal. The group is the number, which may be absent.
_GPU_NAME = re.compile(r"(?i)(?:cuda|hip|rocm|vulkan|metal|mtl|sycl|auto(?=:)):?([0-9]{0,3})")
_VISIBLE_NUMBERS = re.compile(r"([0-9]{1,3}(, ?[0-9]{1,3})*|-1)?")
_PROPORTION = re.compile(r" *([0-9]+\.?[0-9]*|\.[0-9]+) *")
_ALL_LAYERS_BY_HABIT = re.compile(r"99|[1-9][0-9]{2,}")  # -ngl 99 and above


@cache
def hardware_gpus() -> int:
    """The number of hardware GPUs. They are gpu:0 and up, since software adapters come last."""
    from stretto.planning.devices import hardware_gpu_count  # It imports NumPy, which is slow.

    return hardware_gpu_count()


def cuda_fault(number: int) -> str | None:
    """Why the CUDA back end cannot use this GPU, or None if it can."""
    from stretto.planning.devices import why_unusable

    return why_unusable(f"cuda:{number}")


def translate_devices(translation: Translation) -> None:
    """Replace the flags that name devices or split the model with Stretto's own."""
    _DeviceTranslator(translation).translate()


class _DeviceTranslator:
    """Takes llama-server's placement flags out of a translation, and puts ours in."""

    def __init__(self, translation: Translation) -> None:
        self._line = translation
        self._split_mode = translation.take("--split-mode")
        self._tensor_split = translation.take("--tensor-split")
        self._main_gpu = translation.take("--main-gpu")
        self._is_split_off = bool(self._split_mode and self._split_mode.text.lower() == "none")

        self._visible_variable = translation.take(VISIBLE_DEVICES)
        self._visible: list[int] | None = None  # the numbers of the GPUs that it lists
        if variable := self._visible_variable:
            if _VISIBLE_NUMBERS.fullmatch(variable.text):
                self._visible = [int(n) for n in re.findall(r"(?<!-)\b[0-9]+", variable.text)]
            else:
                translation.ignored[variable.origin] = "GPUs are chosen by number; use --device"
                self._visible_variable = None

    def translate(self) -> None:
        if self._line.last("target_devices"):
            self._set_split(self._tensor_split.text if self._tensor_split else "")
        else:
            self._choose_devices()
        self._check_layers_of_split()
        for name in ("device", "target_devices", "draft_device"):
            if argument := self._line.take(name):
                devices = [self._own_name(each.strip()) for each in argument.text.split(",")]
                own = Argument(argument.flag, ",".join(devices), argument.origin)
                self._line.arguments[name] = [own]

    def _set(self, name: str, value: str, cause: Argument) -> None:
        flag = f"--{name.replace('_', '-')}"
        self._line.arguments[name] = [Argument(flag, value, cause.origin)]

    def _gpu_count(self) -> int:
        count = hardware_gpus()
        return count if self._visible is None else min(count, len(self._visible))

    def _choose_devices(self) -> None:
        """Set --device or --target-devices as llama-server would place the model."""
        device = self._line.take("device")
        split_flag = self._tensor_split or self._split_mode
        cause = device or split_flag or self._main_gpu or self._visible_variable
        if cause is None:
            return
        layers = self._line.last("n_gpu_layers")
        offloads = layers is None or layers.value != "0"
        names = []
        if device:
            names = device.text.split(",")
        elif split_flag and offloads:
            names = [f"auto:{number}" for number in range(self._gpu_count())]

        proportions = self._proportions()
        if any(proportions[: len(names)]):  # A device whose proportion is 0 takes no part.
            names = [name for name, share in zip(names, proportions, strict=False) if share]
            proportions = [share for share in proportions if share][: len(names)]
        if len(names) > 1 and not self._is_split_off:
            self._set("target_devices", ",".join(names), cause)
            self._set_split(",".join(f"{share:g}" for share in proportions))
            if self._main_gpu:
                self._line.ignored[self._main_gpu.origin] = "the model is split"
            return

        for unused in filter(None, (self._split_mode, self._tensor_split)):
            self._line.ignored[unused.origin] = "one device holds the model"
        is_chosen_by_proportions = bool(proportions and names)
        main = 0
        if self._main_gpu and not is_chosen_by_proportions:
            main = int(self._main_gpu.value or 0)
        if device or is_chosen_by_proportions:
            self._set("device", names[main] if 0 <= main < len(names) else names[0], cause)
        elif offloads and self._visible == []:
            self._set("device", "cpu", cause)
        elif offloads and (main > 0 or (self._visible and self._visible[0] != 0)):
            self._set("device", f"auto:{max(main, 0)}", cause)  # `auto` would take gpu:0.

    def _proportions(self) -> list[float]:
        """The numbers of --tensor-split, if it applies."""
        if not self._tensor_split or self._is_split_off:
            return []
        parts = re.split(r"[,/]", self._tensor_split.text)
        if not all(_PROPORTION.fullmatch(part) for part in parts):
            raise click.UsageError(f"{self._tensor_split.origin} takes proportions, as in 3,1")
        return [float(part) for part in parts]

    def _set_split(self, proportions: str) -> None:
        """Translate --split-mode and --tensor-split, for a model that is split."""
        if mode := self._split_mode:
            if self._is_split_off:
                raise click.UsageError(f"{mode.origin} none contradicts --target-devices; drop one")
            self._set_agreeing(
                "target_split_mode", mode.text.lower().replace("row", "tensor"), mode
            )
        if self._tensor_split and proportions:
            self._set_agreeing("target_layer_split", proportions, self._tensor_split)

    def _set_agreeing(self, name: str, value: str, cause: Argument) -> None:
        other = self._line.take(name)
        if other and other.value != value:
            raise click.UsageError(f"{cause.origin} contradicts {other.origin}; drop one")
        self._set(name, value, cause)

    def _check_layers_of_split(self) -> None:
        """A split places every layer, so -ngl may only ask for all of them."""
        split = self._line.last("target_devices")
        layers = self._line.last("n_gpu_layers")
        if not (split and layers):
            return
        if _ALL_LAYERS_BY_HABIT.fullmatch(layers.text):
            self._set("n_gpu_layers", "all", layers)
        elif layers.text.isdecimal():
            raise click.UsageError(
                f"{layers.origin} {layers.value} contradicts {split.origin}, which spreads all "
                "layers; use -ngl all, or one device"
            )

    def _own_name(self, name: str) -> str:
        """Stretto's name for a device. A name that is not another server's stays as it is."""
        match = _GPU_NAME.fullmatch(name)
        if not match:
            return "cpu" if name.lower() == "none" else name
        number = int(match[1] or 0)
        if name.lower().startswith("cuda"):
            # The driver applies CUDA_VISIBLE_DEVICES itself, so the number stays as it is.
            if not (fault := cuda_fault(number)):
                return f"cuda:{number}"
            self._line.notices.append(f"the CUDA back end is not used: {fault}")
        if not self._gpu_count():
            self._line.notices.append(f"there is no hardware GPU, so the CPU stands in for {name}")
            return "cpu"
        if self._visible is not None:
            if number >= len(self._visible):
                raise click.UsageError(f"{name} is not among the visible devices; list it there")
            number = self._visible[number]
        self._line.notices.append(f"{name} is gpu:{number} (see --list-devices)")
        return f"gpu:{number}"
