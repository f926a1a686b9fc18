"""Another engine's llama-bench, run once for each sample."""

import json
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from stretto.base.errors import InputError, StrettoError
from stretto.base.settings import LossySettings
from stretto.runtime.model import Model

_KNOWN_TYPES = ("f16", "q8_0", "q4_0")


def cache_types(settings: LossySettings) -> tuple[str, str]:
    """The peer's formats for keys and values. Its smallest stands in for those that it lacks."""
    keys, values = (
        name if name in _KNOWN_TYPES else "q4_0"
        for name in (settings.cache_type_k, settings.cache_type_v)
    )
    return keys, values


class Peer:
    def __init__(self, program: str, arguments: Sequence[str] = ()) -> None:
        found = shutil.which(str(Path(program).expanduser()) if "~" in program else program)
        if not found:
            raise InputError(
                f"--peer {program} is not a program; name a llama-bench binary", "peer"
            )
        self.path, self._arguments = Path(found).absolute(), arguments

    def _run(self, flags: Mapping[str, object]) -> subprocess.CompletedProcess[str]:
        words = [self.path, *(word for flag in flags.items() for word in flag), *self._arguments]
        try:
            return subprocess.run(
                list(map(str, words)), capture_output=True, text=True, errors="replace", check=False
            )
        except OSError as error:
            raise StrettoError(f"cannot run the peer {self.path}: {error.strerror}") from error

    def tokens_per_second(self, model: Model, prompt: int, generated: int, depth: int) -> float:
        settings = model.settings
        keys, values = cache_types(settings.lossy)
        flags = {
            "-m": model.file.path,
            "-p": prompt,
            "-n": generated,
            "-t": model.plan.threads,
            "-b": settings.scheduler.batch_size,
            "-ub": settings.scheduler.ubatch_size,
            "-ctk": keys,
            "-ctv": values,
            "-r": 1,
            "-o": "json",
        } | ({"-d": depth} if depth else {})
        if model.plan.gpu:
            flags["-ngl"] = model.plan.gpu_layers
        if {keys, values} != {"f16"} and not {"-fa", "--flash-attn"} & set(self._arguments):
            flags["-fa"] = 1  # llama.cpp reads quantised values only with flash attention.
        done = self._run(flags)
        if done.returncode and depth and not prompt and "-gp " in done.stdout:
            del flags["-d"]  # ik_llama.cpp has refused it, and shown its own spelling.
            done = self._run(flags | {"-n": 0, "-gp": f"{depth},{generated}"})
        try:
            speed = float(json.loads(done.stdout[done.stdout.index("[") :])[-1]["avg_ts"])
        except (ValueError, LookupError, TypeError):
            speed = 0
        if not speed > 0:
            said = done.stderr.strip().rpartition("\n")[2]
            raise StrettoError(
                f"the peer gave no result (exit status {done.returncode}): {said:.200}"
            )
        return speed
