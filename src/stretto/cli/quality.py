"""`stretto quality`: perplexity, and KL divergence from another model."""

import json
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import click

from stretto.base.files import read_text
from stretto.base.settings import LossySettings
from stretto.cli.flags import EXISTING_FILE, engine_flags, model_flag, one_model
from stretto.cli.sections import SectionedCommand

DEFAULT_CONTEXT = 512  # as in llama-perplexity

_SUMMARY = """\
perplexity       {perplexity:.4f} over {tokens} tokens
against          {against_perplexity:.4f} ({against})
KL divergence    {kl_mean:.6f} mean, {kl_p99:.6f} at the 99th percentile
same best token  {top1:.2%}"""


@click.command(cls=SectionedCommand)
@click.argument("model", required=False)
@model_flag
@click.option(
    "-f",
    "--text",
    "--file",
    "text_path",
    required=True,
    type=EXISTING_FILE,
    help="The text to score.",
)
@click.option(
    "--against",
    metavar="MODEL",
    help="The reference model. The default is MODEL with every lossy option off.",
)
@click.option("--chunks", default=-1, metavar="N", help="Score only the first N chunks.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
@engine_flags
def quality(
    model: str | None,
    named: str | None,
    text_path: Path,
    against: str | None,
    chunks: int,
    as_json: bool,
    **keywords: Any,
) -> None:
    """Score MODEL on a text, in chunks of --ctx-size tokens (512 by default)."""
    from stretto.bench.quality import measure_quality
    from stretto.loading import load_model

    source = one_model(model, named)
    text = read_text(text_path)
    keywords["ctx_size"] = keywords["ctx_size"] or DEFAULT_CONTEXT
    keywords["spec_type"] = "none"  # Nothing is decoded.
    lossless = keywords | dict.fromkeys(LossySettings.names())
    if against:
        lossless["moe_expert_profile"] = None  # A profile belongs to one model.
    with ExitStack() as stack:
        scored = stack.enter_context(closing(load_model(source, keywords)))
        reference = scored
        if against or lossless != keywords:
            reference = stack.enter_context(closing(load_model(against or source, lossless)))
        result = measure_quality(scored, reference, text, chunks)
    click.echo(json.dumps(result, indent=2) if as_json else _SUMMARY.format(**result))
