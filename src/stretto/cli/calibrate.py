"""`stretto calibrate`: which experts a kind of text uses."""

from contextlib import closing
from pathlib import Path
from typing import Any

import click

from stretto.base.files import read_text
from stretto.base.outputs import EXPERT_PROFILE, check_output
from stretto.cli.flags import EXISTING_FILE, engine_flags, model_flag, one_model
from stretto.cli.outputs import command_inputs, force_flag

CHUNK = 2048


@click.command()
@click.argument("model", required=False)
@model_flag
@click.option(
    "-f",
    "--text",
    "--file",
    "texts",
    required=True,
    multiple=True,
    type=EXISTING_FILE,
    help="Text like that to come. Repeatable; each file counts alike.",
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
    texts: tuple[Path, ...],
    output: Path,
    force: bool,
    **keywords: Any,
) -> None:
    """Count how often MODEL uses each expert, for --moe-expert-profile."""
    from stretto.api import load_model
    from stretto.bench.calibration import measure_use
    from stretto.planning.expert_profile import write_profile

    source = one_model(model, named)
    inputs = command_inputs(source, outputs=("output",))
    check_output(output, EXPERT_PROFILE, inputs, force=force)
    contents = {str(path): read_text(path) for path in texts}
    keywords["ctx_size"] = keywords["ctx_size"] or CHUNK
    keywords["spec_type"] = "none"  # Nothing is generated.
    if (keywords["device"] or "").lower().startswith("gpu"):
        raise click.UsageError("experts are counted on the CPU; drop --device")
    keywords["device"] = "cpu"
    with closing(load_model(source, keywords)) as loaded:
        use, tokens = measure_use(loaded, contents)
        write_profile(output, loaded.file, loaded.plan.graph, use, tokens)
    halves = [sum(sorted(layer)[len(layer) // 2 :]) / sum(layer) for layer in use]
    click.echo(
        f"wrote {output}: over {tokens} tokens, half of the experts served "
        f"{sum(halves) / len(halves):.0%} of the uses",
        err=True,
    )
