"""`stretto calibrate`: writing a profile of the experts that a kind of text uses."""

import statistics
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from stretto.base.files import read_text
from stretto.base.outputs import EXPERT_PROFILE, check_output
from stretto.cli.flags import EXISTING_FILE, engine_flags, model_flag, one_model
from stretto.cli.outputs import command_inputs, force_flag
from stretto.cli.sections import SectionedCommand

DEFAULT_CONTEXT = 2048


@click.command(cls=SectionedCommand)
@click.argument("model", required=False)
@model_flag
@click.option(
    "-f",
    "--text",
    "--file",
    "text_paths",
    required=True,
    multiple=True,
    type=EXISTING_FILE,
    help="A sample of the text that the model will see. Repeat the flag for several files, "
    "which all get the same weight.",
)
@click.option(
    "-o",
    "--output",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The profile to write.",
)
@force_flag
@engine_flags
def calibrate(
    model: str | None,
    named: str | None,
    text_paths: tuple[Path, ...],
    output: Path,
    force: bool,
    **keywords: Any,
) -> None:
    """Count how often MODEL uses each expert, and write a profile for --moe-expert-profile."""
    from stretto.bench.calibration import measure_use
    from stretto.loading import load_model
    from stretto.planning.expert_profile import write_profile

    source = one_model(model, named)
    check_output(output, EXPERT_PROFILE, command_inputs(source, outputs=("output",)), force=force)
    texts = {str(path): read_text(path) for path in text_paths}
    if (keywords["device"] or "").lower().startswith("gpu"):
        raise click.UsageError("experts are counted on the CPU; leave --device out")
    keywords["device"] = "cpu"
    keywords["ctx_size"] = keywords["ctx_size"] or DEFAULT_CONTEXT
    keywords["spec_type"] = "none"  # Nothing is decoded.
    with closing(load_model(source, keywords)) as loaded:
        use, tokens = measure_use(loaded, texts)
        write_profile(output, loaded.file, loaded.plan.graph, use, tokens)
    share = statistics.mean(map(_share_of_busier_half, use))
    click.echo(
        f"wrote {output}: over {tokens} tokens, half of the experts served {share:.0%} of the uses",
        err=True,
    )


def _share_of_busier_half(uses: list[float]) -> float:
    return sum(sorted(uses)[len(uses) // 2 :]) / sum(uses)
