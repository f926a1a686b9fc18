"""`stretto gate`: seven variants of cache format and speculation, held to floors and ceilings."""

import logging
import signal
import sys
import tempfile
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from stretto import __version__
from stretto.base.errors import InputError, StrettoError
from stretto.base.files import read_text
from stretto.base.outputs import GATE_REPORT, check_output
from stretto.base.settings import Settings
from stretto.cli.flags import EXISTING_FILE, F, device_flags, model_flag, one_model
from stretto.cli.grid_flags import is_given, list_flag
from stretto.cli.outputs import command_inputs, force_flag

if TYPE_CHECKING:
    from stretto.bench.gate.floors import Floors
    from stretto.bench.gate.variants import Variant

log = logging.getLogger(__name__)

BACKENDS = ("cpu", "cuda", "rocm", "metal", "vulkan")
REPORTS = Path("artifacts/local-inference-ablation")


def _number(
    spellings: str, kind: Any, default: float | None, unit: str, help: str
) -> Callable[[F], F]:
    return click.option(
        *spellings.split(), type=kind, default=default, show_default=True, metavar=unit, help=help
    )


@click.command()
@click.argument("model", required=False)
@model_flag
@click.option("--thresholds", "--gate", type=EXISTING_FILE, help="JSON with floors of speed.")
@click.option("--quick", is_flag=True, help="Three variants, with one run of 96 tokens each.")
@click.option(
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    help=f"Default: a new file in {REPORTS.as_posix()}.",
)
@click.option(
    "--backend",
    type=click.Choice(BACKENDS, case_sensitive=False),
    help="Whose floors apply. Default: the device's.",
)
@list_flag("--variants --variant", "variants", "", "Run only these.", str)
@click.option("--require-all", is_flag=True, help="Fail if a variant is skipped.")
@click.option(
    "-md",
    "--model-draft",
    "--spec-draft-model",
    metavar="MODEL",
    help="The drafter, where MODEL has no MTP head.",
)
@click.option(
    "-f", "--text", type=EXISTING_FILE, help="For KL. Default: Python's language reference."
)
@list_flag(
    "--max-kl",
    "max_kl",
    "",
    "Ceilings: X, FORMAT=X or VARIANT=X.  [default: turbo4=0.008,turbo3=0.02]",
    str,
)
@click.option("--no-kl", is_flag=True, help="Measure only speed.")
@click.option("--baseline", type=EXISTING_FILE, help="An earlier report to compare with.")
@_number("--max-slowdown", click.FloatRange(0, 100), 20, "PERCENT", "Allowed against it.")
@_number("--max-kl-growth", click.FloatRange(0), 20, "PERCENT", "Allowed against it, too.")
@_number("-r --runs", click.IntRange(1), None, "N", "Timed answers of each variant; 3 by default.")
@_number("-n --max-tokens", click.IntRange(1), None, "N", "Most tokens in each; 256 by default.")
@_number("--timeout", click.IntRange(1, 86400), 180, "SECONDS", "For a start or an answer.")
@_number("-t --threads", int, None, "N", "Default: one for each physical core.")
@_number("-c --ctx-size", int, 6048, "N", "The servers' context.")
@force_flag
@device_flags
def gate(model: str | None, named: str | None, **given: Any) -> None:
    """Serve MODEL under each cache format, with and without speculation; check speed and KL.

    The exit status is 1 if a variant fails or misses a limit, or if none ran.
    """
    from stretto.base import documents
    from stretto.bench.gate import verdict
    from stretto.bench.gate.earlier import Earlier

    source, baseline = one_model(model, named), given["baseline"]
    if is_given("variants") and not given["variants"]:
        raise InputError("--variants is empty; name some, or leave it out", "variants")
    _announce_idle_flags(given)
    limits = given["max_slowdown"], given["max_kl_growth"]
    earlier = baseline and Earlier.read(read_text(baseline), str(baseline), *limits)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so as to clean up
    with tempfile.TemporaryDirectory(prefix="stretto-gate-") as scratch:
        report, path = _run(source, given, Path(scratch))
    report = verdict.judged(report, earlier, require_all=given["require_all"])
    for line in verdict.table(report):
        click.echo(line)
    documents.write_json(path, report)
    log.info("wrote %s", path)
    if report["failures"]:
        raise StrettoError(f"the gate failed: {'; '.join(report['failures'])}")


def _announce_idle_flags(given: dict[str, Any]) -> None:
    idle = dict.fromkeys(("text", "max_kl", "max_kl_growth") * given["no_kl"], "with --no-kl")
    if not given["baseline"]:
        idle |= dict.fromkeys(("max_slowdown", "max_kl_growth"), "without --baseline")
    for name, reason in idle.items():
        if is_given(name):
            log.warning("--%s has no effect %s", name.replace("_", "-"), reason)


def _run(source: str, given: dict[str, Any], scratch: Path) -> tuple[dict[str, Any], Path]:
    """The report before its verdict, and its place. Every mistake shows before a server starts."""
    from stretto.bench import system
    from stretto.bench.gate import divergence, floors, variants
    from stretto.bench.gate.earlier import REPORT_VERSION
    from stretto.bench.gate.runner import Gate
    from stretto.bench.gate.throughput import Load
    from stretto.formats.model_file import open_model
    from stretto.store.resolve import resolve

    shared = {name: given[name] for name in ("threads", "ctx_size", "device", "cpu_target")}
    settings = Settings().changed(shared | {n: given[n] for n in ("model_draft", "offline")})
    quick, thresholds, text = given["quick"], given["thresholds"], given["text"]
    chosen = variants.select(given["variants"], quick=quick)
    ceilings = divergence.ceilings(given["max_kl"])
    table = floors.read_floors(read_text(thresholds), str(thresholds)) if thresholds else {}
    used, start = floors.backend_of(settings), datetime.now(UTC)
    backend = given["backend"] or used
    path = given["report"] or REPORTS / f"{start:%Y-%m-%dT%H-%M-%S}-{backend}.json"
    inputs = command_inputs(source, outputs=("report",))
    check_output(path, GATE_REPORT, inputs, force=given["force"])
    file = open_model(resolve(source, offline=settings.source.offline))
    speculates = any(variant.speculates for variant in chosen)
    drafter = variants.choose_drafter(file, settings) if speculates else None
    flags, scorer = {"model": file.path} | shared, None
    if not given["no_kl"]:
        content = read_text(text) if text else divergence.default_text()
        scorer = divergence.Scorer(flags, content, str(text or "pydoc_data"), scratch)
    keys = floors.lookup_keys(system.platform_name(), system.architecture(), backend)
    if backend != used:
        log.warning("--backend %s only picks the floors: the servers run on %s", backend, used)
    if settings.speculation.model_draft and not speculates:
        log.warning("-md has no effect: none of these variants speculates")
    _announce_missing_floors(thresholds, table, keys, chosen)
    runs, tokens, warm_up = (1, 96, 16) if quick else (3, 256, 32)
    load = Load(given["runs"] or runs, given["max_tokens"] or tokens, warm_up, given["timeout"])
    runner, rows = Gate(flags, load, drafter, scorer, table, keys, ceilings, scratch), []
    for number, variant in enumerate(chosen, 1):
        log.info("[%d/%d] %s: %s", number, len(chosen), variant.name, variant.label)
        rows.append(runner.row(variant))
        if problem := rows[-1].get("skipReason") or rows[-1].get("error"):
            log.warning("  %s: %s", "skipped" if "skipped" in rows[-1] else "failed", problem)
    return {
        "report_version": REPORT_VERSION,
        "createdAt": start.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "binary": f"stretto-{__version__}",
        "model": str(file.path),
        "drafter": drafter and str(drafter.path),
        "maxTokens": load.tokens,
        "runs": load.runs,
        "hardware": system.describe_hardware()
        | {"backend": backend, "threads": settings.placement.workers},
        "gate": thresholds and str(thresholds),
        "kl": scorer and scorer.description,
        "variants": rows,
    }, path


def _announce_missing_floors(
    thresholds: Path | None, table: "Floors", keys: list[str], chosen: list["Variant"]
) -> None:
    from stretto.bench.gate.floors import floor_of

    free = [each.name for each in chosen if floor_of(table, keys, each.name)[0] is None]
    if not thresholds:
        log.warning("speed has no floors without --thresholds")
    elif free:
        log.warning("%s has no floor for %s under %s", thresholds, ", ".join(free), ", ".join(keys))
