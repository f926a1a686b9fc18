"""`stretto gpu`: check a GPU against the CPU, and time it against its own limits."""

import json
import logging
import random
from contextlib import closing
from typing import TYPE_CHECKING, Any

import click

from stretto.base.errors import DeviceError
from stretto.cli.flags import device_flags, gpu_flags, model_flag

if TYPE_CHECKING:
    from stretto.backends.interface import Device
    from stretto.jit.targets import Target

log = logging.getLogger(__name__)

REPORT_VERSION = 1
_FORMATS = "Q4_0,Q4_K,Q6_K,Q8_0,F16"
_MOST_KL = 0.01
_LENGTHS = (128, 32)  # tokens read and generated
_SOFTWARE_LENGTHS = (24, 2)  # A software driver takes seconds for each.


@click.command()
@click.argument("model", required=False)
@model_flag
@click.option("--formats", default=_FORMATS, show_default=True, metavar="LIST|all")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@gpu_flags
@device_flags
def gpu(model: str | None, named: str | None, formats: str, as_json: bool, **keywords: Any) -> None:
    """Check and time a GPU's kernels, and with MODEL that model too."""
    from stretto.backends.gpu.backend import gpu_backend_of
    from stretto.base.checks import refuse_unknown
    from stretto.base.settings import FOR_GPU
    from stretto.config import Config
    from stretto.formats.weights import FORMATS
    from stretto.jit.targets import choose_target
    from stretto.planning.devices import choose_gpu

    if (keywords["device"] or "auto").lower() == "auto":
        keywords["device"] = "gpu"
    settings, source = Config.from_keywords(keywords).settings, model or named
    names = list(FORMATS) if formats.lower() == "all" else formats.upper().split(",")
    refuse_unknown(names, FORMATS)
    if not (device := choose_gpu(settings.placement)) or (model and named):
        raise click.UsageError("name a GPU with --device, and at most one model")
    if not source and any(keywords[name] is not None for name in FOR_GPU):
        log.warning("flags for placing and running a model have no effect without MODEL")
    with closing(gpu_backend_of(device).open_limits(device)) as limits:
        best = {"read_gbs": limits.read_bandwidth() / 1e9, "f32_gops": limits.peak() / 1e9}
    report = {"report_version": REPORT_VERSION, "gpu": str(device), **best, "formats": {}}
    say = (lambda line: None) if as_json else click.echo
    say(f"{device}: reads {best['read_gbs']:.1f} GB/s, computes {best['f32_gops']:.0f} GOPS in f32")
    rows: dict[str, dict[str, Any]] = {}
    for name in names:
        rows[name] = row = _format(device, choose_target(settings.placement.cpu_target), name)
        say(
            f"{name:8} {'right' if row['is_right'] else 'WRONG'}; "
            f"one row {row['gbs']:.1f} GB/s ({row['gbs'] / best['read_gbs']:.0%}), "
            f"many rows {row['gops']:.0f} GOPS ({row['gops'] / best['f32_gops']:.0%})"
        )
    report["formats"], wrong = rows, [name for name, row in rows.items() if not row["is_right"]]
    if source:
        lengths = _SOFTWARE_LENGTHS if device.is_emulated else _LENGTHS
        report["model"] = found = _model(source, keywords, *lengths)
        wrong += [source] * (not found["kl_mean"] <= _MOST_KL)
        speeds = ", ".join(f"{key} {found[key]:.1f}" for key in found if key[:2] in ("pp", "tg"))
        say(f"KL from the CPU {found['kl_mean']:.5f}; {speeds} tokens/s")
        say(", ".join(f"{kind} {share:.0%}" for kind, share in found["decoding"].items()))
    if as_json:
        click.echo(json.dumps(report, indent=2))
    if wrong:
        raise DeviceError(f"{device} differs from the CPU on {', '.join(wrong)}; use --device cpu")


def _format(device: "Device", target: "Target", name: str) -> dict[str, Any]:
    from stretto.backends.gpu.diagnostics import TOLERANCE, deviation, matmul_speeds
    from stretto.formats.weights import FORMATS

    is_right = deviation(device, target, FORMATS[name]) < TOLERANCE
    streamed, tiled = matmul_speeds(device, target, FORMATS[name])
    return {"is_right": is_right, "gbs": streamed / 1e9, "gops": tiled / 1e9}


def _model(source: str, keywords: dict[str, Any], read: int, generated: int) -> dict[str, Any]:
    from stretto.api import load_model
    from stretto.bench.gate.divergence import default_text
    from stretto.bench.profile import profile
    from stretto.bench.quality import measure_quality
    from stretto.bench.speed import Test, tokens_per_second

    common = {"ctx_size": read + generated, "spec_type": "none", "offline": keywords["offline"]}
    log.info("comparing %s with the CPU", source)
    with closing(load_model(source, keywords | common)) as model:
        if not model.plan.gpu:
            raise DeviceError(f"no GPU back end can run {source}; use --device cpu")
        with closing(load_model(source, common | {"device": "cpu"})) as on_cpu:
            found = {"kl_mean": measure_quality(model, on_cpu, default_text(), 1)["kl_mean"]}
        for test in (Test(read, 0, 0), Test(0, generated, 0)):
            log.info("timing %s", test.name)
            found[test.name] = max(tokens_per_second(model, test, random.Random(n)) for n in (0, 1))
        is_whole = model.program in model.programs.on_gpu and model.plan.slots == model.plan.experts
        rows = profile(model, Test(0, generated, 0)) if is_whole else []
        return found | {"decoding": {row["op"]: row["share"] for row in rows}}
