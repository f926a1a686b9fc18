"""`stretto gate`: seven variants of KV cache type and speculation, held to limits."""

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
    from stretto.bench.gate.runner import Gate
    from stretto.bench.gate.throughput import Workload
    from stretto.bench.gate.variants import Variant

log = logging.getLogger(__name__)

BACKENDS = ("cpu", "cuda", "rocm", "metal", "vulkan")
REPORTS = Path("artifacts/local-inference-ablation")

_SERVER_SETTINGS = ("threads", "ctx_size", "device", "cpu_target")


def _number_flag(
    spellings: str, type: Any, help: str, *, default: float | None = None, metavar: str = "N"
) -> Callable[[F], F]:
    return click.option(
        *spellings.split(),
        type=type,
        default=default,
        show_default=True,
        metavar=metavar,
        help=help,
    )


@click.command()
@click.argument("model", required=False)
@model_flag
@click.option(
    "--thresholds", "--gate", type=EXISTING_FILE, help="A JSON file with the floors of speed."
)
@click.option(
    "--quick", is_flag=True, help="Run three variants, with one answer of 96 tokens each."
)
@click.option(
    "--report",
    type=click.Path(dir_okay=False, path_type=Path),
    help=f"The report to write. The default is a new file in {REPORTS.as_posix()}.",
)
@click.option(
    "--backend",
    type=click.Choice(BACKENDS, case_sensitive=False),
    help="Apply the floors of this back end. The default is the device's own.",
)
@list_flag("--variants --variant", "variants", "Run only these variants.")
@click.option("--require-all", is_flag=True, help="Fail if a variant is skipped.")
@click.option(
    "-md",
    "--model-draft",
    "--spec-draft-model",
    metavar="MODEL",
    help="The drafter to use if MODEL has no MTP head.",
)
@click.option(
    "-f",
    "--text",
    type=EXISTING_FILE,
    help="The text on which KL divergence is measured. The default is Python's language reference.",
)
@list_flag(
    "--max-kl",
    "max_kl",
    "Ceilings of mean KL divergence, each as X, FORMAT=X or VARIANT=X.  "
    "[default: turbo4=0.008,turbo3=0.02]",
)
@click.option("--no-kl", is_flag=True, help="Measure only speed.")
@click.option("--baseline", type=EXISTING_FILE, help="An earlier report to compare with.")
@_number_flag(
    "--max-slowdown",
    click.FloatRange(0, 100),
    "How much slower than in the baseline a variant may be.",
    default=20,
    metavar="PERCENT",
)
@_number_flag(
    "--max-kl-growth",
    click.FloatRange(0),
    "How much higher than in the baseline a variant's KL divergence may be.",
    default=20,
    metavar="PERCENT",
)
@_number_flag("-r --runs", click.IntRange(1), "Timed answers for each variant; 3 by default.")
@_number_flag("-n --max-tokens", click.IntRange(1), "Maximum tokens in an answer; 256 by default.")
@_number_flag(
    "--timeout",
    click.IntRange(1, 86400),
    "How long a server may take to start, or to answer.",
    default=180,
    metavar="SECONDS",
)
@_number_flag("-t --threads", int, "CPU threads. The default is one for each physical core.")
@_number_flag("-c --ctx-size", int, "The context size of each server.", default=6048)
@force_flag
@device_flags
def gate(model: str | None, named: str | None, **flags: Any) -> None:
    """Serve MODEL with each KV cache type, with and without speculation, and check speed and KL.

    The exit status is 1 if a variant fails or misses a limit, or if none ran.
    """
    from stretto.base import documents
    from stretto.bench import system
    from stretto.bench.gate import floors, verdict
    from stretto.bench.gate.baseline import REPORT_VERSION, Baseline
    from stretto.bench.gate.variants import select

    source = one_model(model, named)
    if is_given("variants") and not flags["variants"]:
        raise InputError("--variants is empty; name some variants, or leave it out", "variants")
    variants = select(flags["variants"], quick=flags["quick"])
    names = (*_SERVER_SETTINGS, "model_draft", "offline")
    settings = Settings().changed({name: flags[name] for name in names})
    baseline = None
    if flags["baseline"]:
        baseline = Baseline.read(flags["baseline"], flags["max_slowdown"], flags["max_kl_growth"])
    start = datetime.now(UTC)
    actual_backend = floors.backend_of(settings.placement)
    backend = flags["backend"] or actual_backend
    path = flags["report"] or REPORTS / f"{start:%Y-%m-%dT%H-%M-%S}-{backend}.json"
    inputs = command_inputs(source, outputs=("report",))
    check_output(path, GATE_REPORT, inputs, force=flags["force"])

    # Exiting by an exception stops the running server and removes the scratch folder.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with tempfile.TemporaryDirectory(prefix="stretto-gate-") as scratch:
        runner = _prepare(source, flags, settings, variants, backend, Path(scratch))
        _announce_ignored_flags(flags, variants, actual_backend)
        _announce_missing_floors(flags["thresholds"], runner, variants)
        rows = _run_variants(runner, variants)

    hardware = system.describe_hardware()
    report = {
        REPORT_VERSION.key: REPORT_VERSION.newest,
        "createdAt": start.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
        "binary": f"stretto-{__version__}",
        "model": str(runner.flags["model"]),
        "drafter": str(runner.drafter.path) if runner.drafter else None,
        "maxTokens": runner.workload.max_tokens,
        "runs": runner.workload.runs,
        "hardware": hardware | {"backend": backend, "threads": settings.placement.workers},
        "gate": str(flags["thresholds"]) if flags["thresholds"] else None,
        "kl": runner.scorer.description if runner.scorer else None,
        "variants": rows,
    }
    judged = verdict.judge(report, baseline, require_all=flags["require_all"])
    for line in verdict.verdict_table(judged):
        click.echo(line)
    documents.write_json(path, judged)
    log.info("wrote %s", path)
    if judged["failures"]:
        raise StrettoError(f"the gate failed: {'; '.join(judged['failures'])}")


def _prepare(
    source: str,
    flags: dict[str, Any],
    settings: Settings,
    variants: list["Variant"],
    backend: str,
    scratch: Path,
) -> "Gate":
    """Read and check every input, so that any mistake shows before a server starts."""
    from stretto.bench import system
    from stretto.bench.gate import divergence, floors
    from stretto.bench.gate.runner import Gate
    from stretto.bench.gate.variants import choose_drafter
    from stretto.store.opening import open_text_model
    from stretto.store.resolve import resolve

    kl_ceilings = divergence.ceilings(flags["max_kl"])
    speed_floors = floors.read_floors(flags["thresholds"]) if flags["thresholds"] else {}
    file = open_text_model(resolve(source, offline=settings.source.offline))
    speculates = any(variant.speculates for variant in variants)
    drafter = choose_drafter(file, settings) if speculates else None
    server_flags = {"model": file.path} | {name: flags[name] for name in _SERVER_SETTINGS}
    scorer = None
    if not flags["no_kl"]:
        text = read_text(flags["text"]) if flags["text"] else divergence.default_text()
        scorer = divergence.Scorer(server_flags, text, str(flags["text"] or "pydoc_data"), scratch)
    return Gate(
        flags=server_flags,
        workload=_workload(flags),
        drafter=drafter,
        scorer=scorer,
        floors=speed_floors,
        floor_keys=floors.lookup_keys(system.platform_name(), system.architecture(), backend),
        kl_ceilings=kl_ceilings,
        scratch=scratch,
    )


def _workload(flags: dict[str, Any]) -> "Workload":
    from stretto.bench.gate.throughput import Workload

    quick = flags["quick"]
    return Workload(
        runs=flags["runs"] or (1 if quick else 3),
        max_tokens=flags["max_tokens"] or (96 if quick else 256),
        warm_up_tokens=16 if quick else 32,
        timeout=flags["timeout"],
    )


def _run_variants(runner: "Gate", variants: list["Variant"]) -> list[dict[str, Any]]:
    rows = []
    for number, variant in enumerate(variants, 1):
        log.info("[%d/%d] %s: %s", number, len(variants), variant.name, variant.label)
        row = runner.run(variant)
        if "skipReason" in row:
            log.warning("  skipped: %s", row["skipReason"])
        elif "error" in row:
            log.warning("  failed: %s", row["error"])
        rows.append(row)
    return rows


def _announce_ignored_flags(flags: dict[str, Any], variants: list["Variant"], backend: str) -> None:
    reasons: dict[str, str] = {}
    if flags["no_kl"]:
        reasons |= dict.fromkeys(("text", "max_kl", "max_kl_growth"), "with --no-kl")
    if not flags["baseline"]:
        reasons |= dict.fromkeys(("max_slowdown", "max_kl_growth"), "without --baseline")
    for name, reason in reasons.items():
        if is_given(name):
            log.warning("--%s has no effect %s", name.replace("_", "-"), reason)
    if flags["backend"] not in (None, backend):
        log.warning(
            "--backend %s only picks the floors: the servers run on %s", flags["backend"], backend
        )
    if flags["model_draft"] and not any(variant.speculates for variant in variants):
        log.warning("-md has no effect: none of these variants speculates")


def _announce_missing_floors(
    thresholds: Path | None, runner: "Gate", variants: list["Variant"]
) -> None:
    from stretto.bench.gate.floors import floor_of

    if not thresholds:
        log.warning("speed has no floors without --thresholds")
        return
    missing = [
        variant.name
        for variant in variants
        if floor_of(runner.floors, runner.floor_keys, variant.name)[0] is None
    ]
    if missing:
        keys = ", ".join(runner.floor_keys)
        log.warning("%s has no floor for %s under %s", thresholds, ", ".join(missing), keys)
