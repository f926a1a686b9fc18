"""`stretto plot`: the charts of a sweep."""

from pathlib import Path

import click

from stretto.base.files import read_text
from stretto.cli.flags import EXISTING_FILE

FOLDER = click.Path(file_okay=False, path_type=Path)


@click.command()
@click.argument("report", type=EXISTING_FILE)
@click.option(
    "-o", "--output", type=FOLDER, metavar="DIR", help="The charts' folder. Default: REPORT's."
)
@click.option(
    "--against", type=EXISTING_FILE, help="Another report of the same grid, to stand as the peer."
)
def plot(report: Path, output: Path | None, against: Path | None) -> None:
    """Draw throughput, latency and the ratio to the peer from a sweep's REPORT."""
    for path in draw_report(report, output or report.parent, against):
        click.echo(path)


def draw_report(report: Path, folder: Path, against: Path | None = None) -> list[Path]:
    from stretto.bench.sweep import charts, points
    from stretto.bench.sweep.report import read_runs

    def read(path: Path) -> list[points.Point]:
        return points.points_of(read_runs(read_text(path), str(path)), str(path))

    ours = read(report)
    return charts.draw(
        points.against(ours, read(against), str(against)) if against else ours, folder
    )
