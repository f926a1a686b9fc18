"""`stretto calibrate`: writing a profile of the experts in use, or priming the n-gram drafter."""

import statistics
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from stretto.base.errors import ModelError
from stretto.base.files import read_text
from stretto.base.outputs import EXPERT_PROFILE, check_output
from stretto.base.settings import names_gpu
from stretto.cli.flags import EXISTING_FILE, engine_flags, model_flag, one_model
from stretto.cli.outputs import command_inputs, force_flag
from stretto.cli.sections import SectionedCommand

DEFAULT_CONTEXT = 2048
_PRIMING_CONTEXT = 8192  # for a batch of answers together
_PRIMING_SECONDS = 60


@click.command(cls=SectionedCommand)
@click.argument("model", required=False)
@model_flag
@click.option(
    "-f",
    "--text",
    "--file",
    "text_paths",
    multiple=True,
    type=EXISTING_FILE,
    help="A sample of the text that the model will see. Repeat the flag for several files, "
    "which all get the same weight.",
)
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    help="The profile to write.",
)
@click.option(
    "--drafts",
    is_flag=True,
    help="Prime the n-gram drafter on text that the model writes itself, in place of a profile.",
)
@click.option(
    "--seconds",
    type=click.IntRange(1, 86_400),
    metavar="N",
    help=f"How long the model writes for --drafts.  [default: {_PRIMING_SECONDS}]",
)
@force_flag
@engine_flags
def calibrate(
    model: str | None,
    named: str | None,
    text_paths: tuple[Path, ...],
    output: Path | None,
    drafts: bool,
    seconds: int | None,
    force: bool,
    **keywords: Any,
) -> None:
    """Count how often MODEL uses each expert, and write a profile for --moe-expert-profile.

    With --drafts, let MODEL write for a minute instead, and store counts of its phrases in the
    cache folder. Speculative decoding then gains from the first answer of every later run.
    """
    source = one_model(model, named)
    if drafts:
        if text_paths or output:
            raise click.UsageError(
                "--drafts counts only the model's own text, and stores it in the cache folder; "
                "leave out --text and -o"
            )
        if keywords["lora"] or keywords["lora_scaled"]:
            raise click.UsageError(
                "--drafts stores counts that all runs of the model share, with any adapter or "
                "none; leave out --lora and --lora-scaled"
            )
        _prime_drafter(source, seconds or _PRIMING_SECONDS, keywords)
    elif seconds:
        raise click.UsageError("--seconds applies only to --drafts")
    elif not (text_paths and output):
        raise click.UsageError("give --text and -o for a profile of the experts, or else --drafts")
    else:
        _profile_experts(source, text_paths, output, force, keywords)


def _prime_drafter(source: str, seconds: int, keywords: dict[str, Any]) -> None:
    from stretto.bench.priming import BATCH, prime
    from stretto.loading import load_chat_model
    from stretto.speculation.priming import write_priming

    keywords["ctx_size"] = keywords["ctx_size"] or _PRIMING_CONTEXT
    keywords["parallel"] = keywords["parallel"] or BATCH + 1
    keywords["spec_type"] = "none"  # A full batch has no spare rows for drafts.
    keywords["lora_init_without_apply"] = True  # An Ollama model may bring an adapter.
    chat = load_chat_model(source, keywords)
    with closing(chat.model) as loaded:
        click.echo(f"the model now writes for up to {seconds} seconds", err=True)
        counts, tokens = prime(chat, seconds)
        if not tokens:
            raise ModelError(f"the model wrote nothing in {seconds} seconds; raise --seconds")
        path = write_priming(loaded.file, counts)
    click.echo(f"wrote {path}: counts of {tokens} tokens", err=True)


def _profile_experts(
    source: str, text_paths: tuple[Path, ...], output: Path, force: bool, keywords: dict[str, Any]
) -> None:
    from stretto.bench.calibration import measure_use
    from stretto.loading import load_model
    from stretto.planning.expert_profile import write_profile

    check_output(output, EXPERT_PROFILE, command_inputs(source, outputs=("output",)), force=force)
    texts = {str(path): read_text(path) for path in text_paths}
    if names_gpu(keywords["device"]):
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
