"""`stretto sweep`: a resumable grid of benchmarks."""

import logging
from pathlib import Path
from typing import Any

import click

from stretto.base.errors import StrettoError
from stretto.base.outputs import SWEEP_REPORT, check_output
from stretto.cli.flags import device_flags
from stretto.cli.grid_flags import grid_flags, is_given, list_flag
from stretto.cli.outputs import command_inputs, force_flag
from stretto.cli.plot import FOLDER, check_charts, draw_report

log = logging.getLogger(__name__)


@click.command()
@click.argument("arguments", nargs=-1, metavar="[GRID.toml] [MODEL]...")
@grid_flags
@list_flag(
    "-q --quant",
    "quants",
    "The quantisations to measure of each repository, folder, F16 file, or path with {quant}.",
)
@click.option(
    "-o",
    "--output",
    "--report",
    default="sweep.json",
    show_default=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The report to write. If it exists, the sweep resumes.",
)
@click.option("--fresh", is_flag=True, help="Discard the report's cells instead of resuming.")
@click.option("--plot", type=FOLDER, metavar="DIR", help="At the end, draw the charts into DIR.")
@click.option(
    "--timeout", type=click.FloatRange(0), metavar="SECONDS", help="Fail a cell that takes longer."
)
@force_flag
@device_flags
def sweep(
    arguments: tuple[str, ...],
    output: Path,
    fresh: bool,
    force: bool,
    plot: Path | None,
    **flags: Any,
) -> None:
    """Benchmark every combination of models and settings, into one JSON report.

    The keys of GRID.toml are the long flags, as in `threads = [1, 2]`. A flag replaces its key.
    """
    from stretto.base import documents
    from stretto.bench.sweep import grid as grids
    from stretto.bench.sweep.report import open_report
    from stretto.bench.sweep.runner import run_cells

    grid = documents.validate(grids.Grid, _grid_keys(arguments, flags), "the flags")
    settings = grids.common_flags(grid)
    combinations = grids.combinations(grid)

    # The arguments include the grid file.
    names = [*arguments, *grids.model_names(grid), settings["peer"]]
    inputs = command_inputs(*names, outputs=("output", "plot"))
    check_output(output, SWEEP_REPORT, inputs, force=force)
    if plot:
        check_charts(plot, [*inputs, output], force=force)

    report = open_report(output, settings, fresh=fresh)
    models = grids.prepare_models(grid)
    cells = [grids.Cell(model, combination) for model in models for combination in combinations]
    try:
        failed = run_cells(cells, report, output, grid.timeout)
    except KeyboardInterrupt:
        command = "the same command without --fresh" if fresh else "the same command"
        log.warning("interrupted: %s resumes from %s", command, output)
        raise
    if plot and failed < len(cells):
        report["plots"] = [str(path) for path in draw_report(output, plot)]
        documents.write_json(output, report)
    if failed:
        raise StrettoError(
            f"{failed} of {len(cells)} cells failed, and {output} says why; "
            "the same command tries them again"
        )
    log.info("wrote %s", output)


def _grid_keys(arguments: tuple[str, ...], flags: dict[str, Any]) -> dict[str, Any]:
    """Merge the grid file's keys, the flags that were given, and the models among the arguments."""
    from stretto.bench.sweep.grid import read_grid

    files = [name for name in arguments if name.lower().endswith(".toml")]
    models = [name for name in arguments if name not in files]
    if len(files) > 1 or not all(Path(file).is_file() for file in files):
        raise click.UsageError(f"name one grid file that exists, not {', '.join(files)}")
    keys = read_grid(Path(files[0])) if files else {}
    keys |= {name: value for name, value in flags.items() if is_given(name)}
    if models:
        keys["models"] = models + flags["models"]
    if not keys.get("models"):
        raise click.UsageError("name a model with -m, or a TOML file that has the key `models`")
    return keys
