"""`stretto gpu`: checking a GPU against the CPU, and timing it against its own limits."""

import json
from collections.abc import Callable
from typing import Any

import click

from stretto.base.errors import DeviceError
from stretto.cli.flags import device_flags, gpu_flags, model_flag
from stretto.cli.sections import SectionedCommand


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
@gpu_flags
@device_flags
def gpu(model: str | None, named: str | None, formats: str, as_json: bool, **keywords: Any) -> None:
    """Check a GPU's kernels against the CPU, and time them and a model.

    Without MODEL, it times a model of Llama 2 7B's shape with random Q4_0 weights.
    """
    from stretto.base.declarations import refuse_unknown
    from stretto.bench.gpu_report import GpuReport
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
