"""The peer of a benchmark: another engine's llama-bench, which is run once for each sample."""

import json
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from stretto.base.errors import InputError, StrettoError
from stretto.base.settings import LossySettings
from stretto.runtime.model import Model

_PEER_CACHE_TYPES = ("f16", "q8_0", "q4_0")


def cache_types(settings: LossySettings) -> tuple[str, str]:
    """The peer's K and V cache types. Its smallest type stands in for any that it lacks."""
    keys, values = (
        name if name in _PEER_CACHE_TYPES else "q4_0"
        for name in (settings.cache_type_k, settings.cache_type_v)
    )
    return keys, values


class Peer:
    """A llama-bench binary, with the user's extra arguments for it."""

    def __init__(self, program: str, arguments: Sequence[str] = ()) -> None:
        found = shutil.which(str(Path(program).expanduser()) if "~" in program else program)
        if not found:
            message = f"--peer {program} is not a program; name a llama-bench binary"
            raise InputError(message, "peer")
        self.path = Path(found).absolute()
        self._arguments = arguments

    def tokens_per_second(self, model: Model, n_prompt: int, n_gen: int, n_depth: int) -> float:
        """Time one test on the file and with the settings of `model`."""
        flags = self._flags(model, n_prompt, n_gen, n_depth)
        done = self._run(flags)
        # ik_llama.cpp refuses -d, and its usage text shows its own flag for decode at a depth.
        if done.returncode and n_depth and not n_prompt and "-gp " in done.stdout:
            del flags["-d"]
            done = self._run(flags | {"-n": 0, "-gp": f"{n_depth},{n_gen}"})
        try:
            results = json.loads(done.stdout[done.stdout.index("[") :])
            speed = float(results[-1]["avg_ts"])
        except (ValueError, LookupError, TypeError):
            speed = 0
        if not speed > 0:
            reason = done.stderr.strip().rpartition("\n")[2]
            raise StrettoError(
                f"the peer gave no result (exit status {done.returncode}): {reason:.200}"
            )
        return speed

    def _flags(self, model: Model, n_prompt: int, n_gen: int, n_depth: int) -> dict[str, object]:
        settings = model.settings
        keys, values = cache_types(settings.lossy)
        flags: dict[str, object] = {
            "-m": model.file.path,
            "-p": n_prompt,
            "-n": n_gen,
            "-t": model.plan.threads,
            "-b": settings.scheduler.batch_size,
            "-ub": settings.scheduler.ubatch_size,
            "-ctk": keys,
            "-ctv": values,
            "-r": 1,
            "-o": "json",
        }
        if n_depth:
            flags["-d"] = n_depth
        if model.plan.gpu:
            flags["-ngl"] = model.plan.gpu_layers
        is_quantised = {keys, values} != {"f16"}
        if is_quantised and not {"-fa", "--flash-attn"} & set(self._arguments):
            flags["-fa"] = 1  # llama.cpp reads a quantised V cache only with flash attention.
        return flags

    def _run(self, flags: Mapping[str, object]) -> subprocess.CompletedProcess[str]:
        command = [str(self.path)]
        for flag, value in flags.items():
            command += (flag, str(value))
        command += self._arguments
        try:
            return subprocess.run(
                command, capture_output=True, text=True, errors="replace", check=False
            )
        except OSError as error:
            raise StrettoError(f"cannot run the peer {self.path}: {error.strerror}") from error
