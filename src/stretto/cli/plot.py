"""`stretto plot`: drawing the charts of a sweep."""

from pathlib import Path

import click

from stretto.base.outputs import PNG, check_output
from stretto.cli.flags import EXISTING_FILE
from stretto.cli.outputs import command_inputs, force_flag

FOLDER = click.Path(file_okay=False, path_type=Path)


@click.command()
@click.argument("report", type=EXISTING_FILE)
@click.option(
    "-o",
    "--output",
    type=FOLDER,
    metavar="DIR",
    help="The folder for the charts. The default is the folder of REPORT.",
)
@click.option(
    "--against", type=EXISTING_FILE, help="Another report of the same grid, to use as the peer."
)
@force_flag
def plot(report: Path, output: Path | None, against: Path | None, force: bool) -> None:
    """Draw throughput, latency and the ratio to the peer from a sweep's REPORT."""
    folder = output or report.parent
    check_charts(folder, command_inputs(outputs=("output",)), force=force)
    for path in draw_report(report, folder, against):
        click.echo(path)


def check_charts(folder: Path, inputs: list[Path], *, force: bool) -> None:
    """Refuse to start if the charts cannot be drawn, or would overwrite what they must not."""
    from stretto.bench.sweep.charts import chart_paths  # This fails without matplotlib.

    for path in chart_paths(folder).values():
        check_output(path, PNG, inputs, force=force)


def draw_report(report: Path, folder: Path, against: Path | None = None) -> list[Path]:
    """Write a report's charts into `folder`, and return their paths."""
    from stretto.bench.sweep import charts, points
    from stretto.bench.sweep.report import read_runs

    ours = points.points_of(read_runs(report), str(report))
    if against:
        theirs = points.points_of(read_runs(against), str(against))
        ours = points.against(ours, theirs, str(against))
    return charts.draw(ours, folder)
