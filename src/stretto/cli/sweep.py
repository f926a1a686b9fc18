"""`stretto sweep`: a resumable grid of benchmarks."""

import logging
from pathlib import Path
from typing import Any

import click

from stretto.base.errors import StrettoError
from stretto.base.files import read_text
from stretto.base.outputs import SWEEP_REPORT, check_output
from stretto.cli.flags import device_flags
from stretto.cli.grid_flags import grid_flags, is_given, list_flag
from stretto.cli.outputs import command_inputs, force_flag
from stretto.cli.plot import FOLDER, check_charts, draw_report

log = logging.getLogger(__name__)

_KEYS = {"prompts": "n_prompt", "generated": "n_gen", "depths": "n_depth"}


@click.command()
@click.argument("arguments", nargs=-1, metavar="[GRID.toml] [MODEL]...")
@grid_flags
@list_flag("-q --quant", "quants", "", "For each repository, folder or {quant} in a path.", str)
@click.option(
    "-o",
    "--output",
    "--report",
    default="sweep.json",
    show_default=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The report. If it exists, the sweep resumes.",
)
@click.option("--fresh", is_flag=True, help="Discard the report's cells instead.")
@click.option("--plot", type=FOLDER, metavar="DIR", help="Draw the charts there at the end.")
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
    from stretto.bench.sweep.grid import (
        Cell,
        Grid,
        combinations,
        common_flags,
        model_names,
        subjects,
    )
    from stretto.bench.sweep.report import open_report
    from stretto.bench.sweep.runner import run_cells

    grid = documents.validate(Grid, _keys(arguments, flags), "the flags")
    settings, each_model = common_flags(grid), combinations(grid)
    # Among the arguments is the grid file.
    inputs = command_inputs(
        *arguments, *model_names(grid), settings["peer"], outputs=("output", "plot")
    )
    check_output(output, SWEEP_REPORT, inputs, force=force)
    if plot:
        check_charts(plot, [*inputs, output], force=force)
    report = open_report(output, settings, fresh=fresh)
    cells = [Cell(subject, each) for subject in subjects(grid) for each in each_model]
    try:
        failed = run_cells(cells, report, output, grid.timeout)
    except KeyboardInterrupt:
        without = " without --fresh" * fresh
        log.warning("interrupted: the same command%s resumes from %s", without, output)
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


def _keys(arguments: tuple[str, ...], flags: dict[str, Any]) -> dict[str, Any]:
    from stretto.bench.sweep.grid import read_grid

    files = [Path(name) for name in arguments if name.lower().endswith(".toml")]
    if len(files) > 1 or not all(file.is_file() for file in files):
        raise click.UsageError(f"name one grid file that exists, not {', '.join(map(str, files))}")
    keys = read_grid(read_text(files[0]), files[0]) if files else {}
    for name, value in flags.items():
        if is_given(name):
            keys[_KEYS.get(name, name)] = value
    if named := [name for name in arguments if not name.lower().endswith(".toml")]:
        keys["models"] = named + flags["models"]
    if not keys.get("models"):
        raise click.UsageError("name a model with -m, or a TOML file with `models`")
    return keys
