"""`stretto gpu`: checking a GPU against the CPU, and timing it against its own limits."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from stretto.base.errors import DeviceError
from stretto.cli.flags import device_flags, gpu_flags, model_flag
from stretto.cli.sections import SectionedCommand

_DEFAULT_ARCH = "sm_80"


@click.command(cls=SectionedCommand)
@click.argument("model", required=False)
@model_flag
@click.option(
    "--formats",
    default="all",
    show_default=True,
    metavar="LIST|all",
    help="The weight formats whose kernels are checked.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
@click.option(
    "--emit-ptx",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Only write the model's CUDA kernels to this folder. It needs no GPU.",
)
@click.option(
    "--arch",
    metavar="sm_NN",
    help=f"The GPU architecture for --emit-ptx, from sm_75 on.  [default: {_DEFAULT_ARCH}]",
)
@gpu_flags
@device_flags
def gpu(
    model: str | None,
    named: str | None,
    formats: str,
    as_json: bool,
    emit_ptx: Path | None,
    arch: str | None,
    **keywords: Any,
) -> None:
    """Check a GPU's kernels against the CPU, and time them and a model.

    Without MODEL, it times a model of Llama 2 7B's shape with random Q4_0 weights.
    """
    from stretto.base.declarations import refuse_unknown
    from stretto.bench.gpu_report import GpuReport
    from stretto.config import Config
    from stretto.formats.weights import FORMATS
    from stretto.jit.targets import choose_target
    from stretto.planning.devices import choose_gpu

    if model and named:
        raise click.UsageError("name at most one model")
    source = model or named
    if emit_ptx:
        _emit_ptx(source, emit_ptx, arch or _DEFAULT_ARCH, keywords)
        return
    if arch:
        raise click.UsageError("--arch needs --emit-ptx")

    if (keywords["device"] or "auto").lower() == "auto":
        keywords["device"] = "gpu"
    placement = Config.from_keywords(keywords).settings.placement
    format_names = list(FORMATS) if formats.lower() == "all" else formats.upper().split(",")
    refuse_unknown(format_names, FORMATS)
    device = choose_gpu(placement)
    if not device:
        raise click.UsageError("name a GPU with --device")

    show: Callable[[str], None] = (lambda line: None) if as_json else click.echo
    report = GpuReport(device, choose_target(placement.cpu_target), show)
    report.measure_limits()
    report.check_formats([FORMATS[name] for name in format_names])
    report.check_ops()
    if source:
        report.check_model(source, keywords)
    else:
        report.time_random_model(keywords)
    if as_json:
        click.echo(json.dumps(report.fields, indent=2))
    if report.wrong:
        names = ", ".join(report.wrong)
        raise DeviceError(f"{device} differs from the CPU on {names}; use --device cpu")


def _emit_ptx(source: str | None, folder: Path, arch: str, keywords: dict[str, Any]) -> None:
    from stretto.bench.ptx_files import emit_ptx
    from stretto.config import Config

    context = click.get_current_context()
    checks = (context.get_parameter_source(name) for name in ("formats", "as_json"))
    if any(source is not ParameterSource.DEFAULT for source in checks):
        raise click.UsageError("--emit-ptx checks nothing, so it takes no --formats or --json")
    if not (keywords["device"] or "cuda").lower().startswith(("cuda", "auto")):
        raise click.UsageError("--emit-ptx writes CUDA's kernels; use --device cuda")
    number = re.fullmatch(r"sm_(\d{2,3})", arch)
    if not number or int(number[1]) < 75:
        raise click.BadParameter("name one from sm_75 on, such as sm_90", param_hint="--arch")
    settings = Config.from_keywords(keywords | {"device": None}).settings
    paths = emit_ptx(source, settings, divmod(int(number[1]), 10), folder)
    click.echo(f"wrote {len(paths)} kernels to {folder}")
