"""`stretto gpu`: checking a GPU against the CPU, and timing it against its own limits."""

import json
import logging
import random
from collections.abc import Callable
from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from stretto.base.errors import DeviceError
from stretto.cli.flags import device_flags, gpu_flags, model_flag
from stretto.cli.sections import SectionedCommand

if TYPE_CHECKING:
    from stretto.backends.interface import Device
    from stretto.jit.targets import Target

log = logging.getLogger(__name__)

REPORT_VERSION = 1

_DEFAULT_FORMATS = "Q4_0,Q4_K,Q6_K,Q8_0,F16"
_MAX_KL = 0.01  # A model whose mean KL divergence from the CPU is higher counts as wrong.
_TIMED_RUNS = 2


@click.command(cls=SectionedCommand)
@click.argument("model", required=False)
@model_flag
@click.option(
    "--formats",
    default=_DEFAULT_FORMATS,
    show_default=True,
    metavar="LIST|all",
    help="The weight formats whose kernels are checked.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
@gpu_flags
@device_flags
def gpu(model: str | None, named: str | None, formats: str, as_json: bool, **keywords: Any) -> None:
    """Check and time a GPU's kernels. With MODEL, check and time that model too."""
    from stretto.base.declarations import refuse_unknown
    from stretto.base.settings import FOR_GPU
    from stretto.config import Config
    from stretto.formats.weights import FORMATS
    from stretto.jit.targets import choose_target
    from stretto.planning.devices import choose_gpu

    if (keywords["device"] or "auto").lower() == "auto":
        keywords["device"] = "gpu"
    placement = Config.from_keywords(keywords).settings.placement
    format_names = list(FORMATS) if formats.lower() == "all" else formats.upper().split(",")
    refuse_unknown(format_names, FORMATS)
    device = choose_gpu(placement)
    if not device or (model and named):
        raise click.UsageError("name a GPU with --device, and at most one model")
    source = model or named
    if not source and any(keywords[name] is not None for name in FOR_GPU):
        log.warning("flags for placing and running a model have no effect without MODEL")

    show: Callable[[str], None] = (lambda line: None) if as_json else click.echo
    report = _check_kernels(device, choose_target(placement.cpu_target), format_names, show)
    wrong = [name for name, row in report["formats"].items() if not row["is_right"]]
    if source:
        report["model"] = _check_model(source, keywords, device, show)
        is_right = report["model"]["kl_mean"] <= _MAX_KL
        if not is_right:
            wrong.append(source)
    if as_json:
        click.echo(json.dumps(report, indent=2))
    if wrong:
        raise DeviceError(f"{device} differs from the CPU on {', '.join(wrong)}; use --device cpu")


def _check_kernels(
    device: "Device", target: "Target", format_names: list[str], show: Callable[[str], None]
) -> dict[str, Any]:
    """Measure the GPU's limits, and then check and time the matmul of each weight format."""
    from stretto.backends.gpu.backend import gpu_backend_of
    from stretto.backends.gpu.diagnostics import TOLERANCE, deviation, matmul_speeds
    from stretto.formats.weights import FORMATS

    with closing(gpu_backend_of(device).open_limits(device)) as limits:
        peak_gbs = limits.read_bandwidth() / 1e9
        peak_gops = limits.peak() / 1e9
    show(f"{device}: reads {peak_gbs:.1f} GB/s, computes {peak_gops:.0f} GOPS in f32")
    rows = {}
    for name in format_names:
        is_right = deviation(device, target, FORMATS[name]) < TOLERANCE
        gbs, gops = (rate / 1e9 for rate in matmul_speeds(device, target, FORMATS[name]))
        rows[name] = {"is_right": is_right, "gbs": gbs, "gops": gops}
        show(
            f"{name:8} {'right' if is_right else 'WRONG'}; "
            f"decode {gbs:.1f} GB/s ({gbs / peak_gbs:.0%}), "
            f"prefill {gops:.0f} GOPS ({gops / peak_gops:.0%})"
        )
    return {
        "report_version": REPORT_VERSION,
        "gpu": str(device),
        "read_gbs": peak_gbs,
        "f32_gops": peak_gops,
        "formats": rows,
    }


def _check_model(
    source: str, keywords: dict[str, Any], device: "Device", show: Callable[[str], None]
) -> dict[str, Any]:
    """Compare a model's logits with the CPU's, time it, and profile one decode step."""
    from stretto.bench.gate.divergence import default_text
    from stretto.bench.profile import profile
    from stretto.bench.quality import measure_quality
    from stretto.bench.speed import Test, tokens_per_second
    from stretto.loading import load_model

    # A software driver takes seconds for each token.
    prefill = Test(n_prompt=24 if device.is_emulated else 128)
    decode = Test(n_gen=2 if device.is_emulated else 32)
    common = {
        "ctx_size": prefill.n_prompt + decode.n_gen,
        "spec_type": "none",
        "offline": keywords["offline"],
    }
    log.info("comparing %s with the CPU", source)
    with closing(load_model(source, keywords | common)) as model:
        if not model.plan.gpu:
            raise DeviceError(f"no GPU back end can run {source}; use --device cpu")
        with closing(load_model(source, common | {"device": "cpu"})) as on_cpu:
            kl_mean = measure_quality(model, on_cpu, default_text(), chunks=1)["kl_mean"]
        speeds = {}
        for test in (prefill, decode):
            log.info("timing %s", test.name)
            runs = (tokens_per_second(model, test, random.Random(n)) for n in range(_TIMED_RUNS))
            speeds[test.name] = max(runs)
        holds_all_experts = model.plan.slots == model.plan.experts
        can_profile = model.program in model.programs.on_gpu and holds_all_experts
        rows = profile(model, decode) if can_profile else []
    shares = {row["op"]: row["share"] for row in rows}
    speeds_text = ", ".join(f"{name} {speed:.1f}" for name, speed in speeds.items())
    show(f"KL from the CPU {kl_mean:.5f}; {speeds_text} tokens/s")
    show(", ".join(f"{kind} {share:.0%}" for kind, share in shares.items()))
    return {"kl_mean": kl_mean, **speeds, "decoding": shares}
