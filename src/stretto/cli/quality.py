"""`stretto quality`: perplexity, and divergence from another model."""

import json
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import click

from stretto.base.files import read_text
from stretto.base.settings import LossySettings
from stretto.cli.flags import EXISTING_FILE, engine_flags, model_flag, one_model

CHUNK = 512


@click.command()
@click.argument("model", required=False)
@model_flag
@click.option(
    "-f", "--text", "--file", required=True, type=EXISTING_FILE, help="The text to score."
)
@click.option("--against", metavar="MODEL", help="Default: MODEL with every lossy option off.")
@click.option("--chunks", default=-1, metavar="N", help="Score only the first N chunks.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@engine_flags
def quality(
    model: str | None,
    named: str | None,
    text: Path,
    against: str | None,
    chunks: int,
    as_json: bool,
    **keywords: Any,
) -> None:
    """Score MODEL on a text, in chunks of --ctx-size tokens (512 by default)."""
    from stretto.api import load_model
    from stretto.bench.quality import measure_quality

    source, content = one_model(model, named), read_text(text)
    keywords["ctx_size"] = keywords["ctx_size"] or CHUNK
    keywords["spec_type"] = "none"  # Nothing is generated.
    with ExitStack() as stack:
        scored = other = stack.enter_context(closing(load_model(source, keywords)))
        lossless = keywords | dict.fromkeys(LossySettings.names())
        if against:
            lossless["moe_expert_profile"] = None
        if against or lossless != keywords:
            other = stack.enter_context(closing(load_model(against or source, lossless)))
        r = measure_quality(scored, other, content, chunks)
    if as_json:
        click.echo(json.dumps(r, indent=2))
        return
    click.echo(f"perplexity       {r['perplexity']:.4f} over {r['tokens']} tokens")
    click.echo(f"against          {r['against_perplexity']:.4f} ({r['against']})")
    click.echo(
        f"KL divergence    {r['kl_mean']:.6f} mean, {r['kl_p99']:.6f} at the 99th percentile"
    )
    click.echo(f"same best token  {r['top1']:.2%}")
