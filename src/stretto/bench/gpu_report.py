"""What `stretto gpu` finds out: whether a GPU computes what the CPU does, and how fast it is."""

import logging
import math
import random
import statistics
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

from stretto.backends.gpu import checks, diagnostics
from stretto.backends.gpu.backend import gpu_backend_of
from stretto.backends.interface import Device
from stretto.base.errors import DeviceError
from stretto.base.files import human_size
from stretto.bench.gate.divergence import default_text
from stretto.bench.profile import profile
from stretto.bench.quality import measure_quality
from stretto.bench.random_llama import LLAMA_2_7B, MINIATURE, random_llama
from stretto.bench.speed import Test, share_of_limit, tokens_per_second
from stretto.formats.blocks import WeightFormat
from stretto.jit.targets import Target
from stretto.loading import load_model
from stretto.runtime.model import Model

log = logging.getLogger(__name__)

REPORT_VERSION = 1

_MAX_KL = 0.01  # A model whose mean KL divergence from the CPU is higher counts as wrong.
_TIMED_RUNS = 3
# The random model's weights may take this share of the GPU's memory. Its KV cache needs the rest.
_WEIGHTS_SHARE = 0.7
# A software driver takes seconds for each token of a real model.
_EMULATED_TESTS = (Test(n_prompt=24), Test(n_gen=2))


def _verdict(is_right: bool) -> str:
    return "right" if is_right else "WRONG"


class GpuReport:
    """Each method adds its results to `fields`, and passes them to `show` as lines of text."""

    def __init__(self, device: Device, target: Target, show: Callable[[str], None]) -> None:
        self.fields: dict[str, Any] = {"report_version": REPORT_VERSION, "gpu": str(device)}
        self.wrong: list[str] = []  # the names of the checks that failed
        self._device = device
        self._backend = gpu_backend_of(device)
        self._target = target
        self._show = show

    def measure_limits(self) -> None:
        """Time kernels that only read or only multiply. The other methods compare with those."""
        with closing(self._backend.open_limits(self._device)) as limits:
            self._read_gbs = limits.read_bandwidth() / 1e9
            self._copy_gbs = limits.copy_bandwidth() / 1e9
            self._peak_gops = limits.peak() / 1e9
        type = self._backend.matmul_type
        self.fields |= {
            "read_gbs": self._read_gbs,
            "copy_gbs": self._copy_gbs,
            f"{type}_gops": self._peak_gops,
        }
        self._show(
            f"{self._device}: reads {self._read_gbs:.1f} GB/s, copies {self._copy_gbs:.1f} GB/s, "
            f"computes {self._peak_gops:.0f} GOPS in {type}"
        )

    def _check(self, case: checks.Case) -> dict[str, Any]:
        error = checks.error_of(case, self._device, self._target)
        is_right = error <= case.tolerance
        if not is_right:
            self.wrong.append(case.name)
        return {"is_right": is_right, "error": error if math.isfinite(error) else None}

    def check_formats(self, formats: Sequence[WeightFormat]) -> None:
        """Check and time the matmuls of each weight format."""
        rows = self.fields["formats"] = {}
        for format in formats:
            with tempfile.TemporaryDirectory() as folder:
                row = self._check(checks.format_case(Path(folder), format))
            speeds = diagnostics.matmul_speeds(self._device, self._target, format)
            gbs, gops = (rate / 1e9 for rate in speeds)
            rows[format.name] = row | {"gbs": gbs, "gops": gops}
            self._show(
                f"{format.name:8} {_verdict(row['is_right'])}; "
                f"decode {gbs:.1f} GB/s ({gbs / self._read_gbs:.0%}), "
                f"prefill {gops:.0f} GOPS ({gops / self._peak_gops:.0%})"
            )

    def check_ops(self) -> None:
        """Check all other kernels, and the promise of the same bits if the back end makes it."""
        rows = self.fields["ops"] = {}
        with tempfile.TemporaryDirectory() as folder:
            for case in checks.op_cases(Path(folder)):
                if all(map(self._backend.supports, case.graph.ops)):
                    rows[case.name] = self._check(case)
                    verdict = _verdict(rows[case.name]["is_right"])
                else:
                    verdict = f"not in the {self._backend.name} back end"
                self._show(f"{case.name}: {verdict}")
        if self._backend.keeps_bits:
            name = "same bits in any batch"
            rows[name] = {"is_right": diagnostics.keeps_bits(self._device, self._target)}
            self._show(f"{name}: {_verdict(rows[name]['is_right'])}")
            if not rows[name]["is_right"]:
                self.wrong.append(name)

    def _time(self, model: Model, prefill: Test, decode: Test) -> dict[str, Any]:
        """Time the whole engine, and then each kind of op in one decode step."""
        speeds = {}
        for test in (prefill, decode):
            log.info("timing %s", test.name)
            _warm_up, *runs = (
                tokens_per_second(model, test, random.Random(n)) for n in range(1 + _TIMED_RUNS)
            )
            speeds[test.name] = statistics.median(runs)
        of_peak = share_of_limit(model, prefill, speeds[prefill.name], 1e9 * self._peak_gops)
        of_copy = share_of_limit(model, decode, speeds[decode.name], 1e9 * self._copy_gbs)
        self._show(
            f"{prefill.name} {speeds[prefill.name]:.1f} tokens/s "
            f"({of_peak['share']:.0%} of the {self._backend.matmul_type} peak), "
            f"{decode.name} {speeds[decode.name]:.1f} tokens/s "
            f"({of_copy['share']:.0%} of the copy bandwidth)"
        )
        holds_all_experts = model.plan.slots == model.plan.experts
        can_profile = model.program in model.programs.on_gpu and holds_all_experts
        shares = {row["op"]: row["share"] for row in profile(model, decode)} if can_profile else {}
        if shares:
            self._show(", ".join(f"{kind} {share:.0%}" for kind, share in shares.items()))
        return speeds | {
            "prefill_share": of_peak["share"],
            "decode_share": of_copy["share"],
            "decoding": shares,
        }

    def _require_gpu(self, model: Model, name: str) -> None:
        if not model.plan.gpu or model.plan.gpu.backend is not self._backend:
            raise DeviceError(f"the {self._backend.name} back end cannot run {name}")

    def check_model(self, source: str, keywords: Mapping[str, Any]) -> None:
        """Compare a model's logits with the CPU's, and time it."""
        tests = _EMULATED_TESTS if self._device.is_emulated else (Test(128), Test(n_gen=32))
        common = {
            "ctx_size": sum(test.n_prompt + test.n_gen for test in tests),
            "spec_type": "none",
            "offline": keywords["offline"],
        }
        log.info("comparing %s with the CPU", source)
        with closing(load_model(source, {**keywords, **common})) as model:
            self._require_gpu(model, source)
            with closing(load_model(source, common | {"device": "cpu"})) as on_cpu:
                kl_mean = measure_quality(model, on_cpu, default_text(), chunks=1)["kl_mean"]
            self._show(f"{source}: KL from the CPU {kl_mean:.5f}")
            self.fields["model"] = {"kl_mean": kl_mean, **self._time(model, *tests)}
        if not kl_mean <= _MAX_KL:  # NaN is wrong too.
            self.wrong.append(source)

    def time_random_model(self, keywords: Mapping[str, Any]) -> None:
        """Time Llama 2 7B's shape as llama-bench would. A small GPU gets fewer of its layers."""
        shape = MINIATURE if self._device.is_emulated else LLAMA_2_7B
        tests = _EMULATED_TESTS if self._device.is_emulated else (Test(512), Test(n_gen=128))
        settings = {"ctx_size": max(test.context for test in tests), "spec_type": "none"}
        with tempfile.TemporaryDirectory() as folder:
            whole = random_llama(Path(folder), shape)
            whole.close()
            affordable = int(shape.layers * _WEIGHTS_SHARE * self._device.memory / whole.size)
            layers = min(max(affordable, 1), shape.layers)
            file = random_llama(Path(folder), replace(shape, layers=layers))
            with closing(load_model(file, {**keywords, **settings})) as model:
                self._require_gpu(model, shape.name)
                self._show(
                    f"Random Q4_0 weights in the shape of {shape.name}, "
                    f"with {layers} of its {shape.layers} layers ({human_size(file.size)}):"
                )
                facts = {"shape": shape.name, "layers": layers, "bytes": file.size}
                self.fields["random_model"] = facts | self._time(model, *tests)
