"""llama-bench's flags, which take lists. `bench` and `sweep` share them."""

from collections.abc import Callable
from typing import Any

import click

from stretto.cli.flags import flag_group


def list_flag(
    spellings: str, name: str, default: str, help: str, kind: Any = int
) -> Callable[..., Any]:
    """It may be repeated, and each value may be a comma list."""

    def parse(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> Any:
        convert: Any = click.IntRange(min=-(name == "threads")) if kind is int else click.STRING
        words = [word.strip() for each in given or [default] for word in each.split(",")]
        return [convert(word, parameter, context) for word in words if word]

    shown = f"{help}  [default: {default}]" if default not in ("", "-1") else help
    return click.option(
        *spellings.split(), name, multiple=True, callback=parse, metavar="LIST", help=shown
    )


def is_given(name: str) -> bool:
    """Whether the user typed this flag of the running command."""
    source = click.get_current_context().get_parameter_source(name)
    return source is not click.core.ParameterSource.DEFAULT


grid_flags = flag_group(
    list_flag("-m --model", "models", "", "The models.", str),
    list_flag("-p --n-prompt", "prompts", "512", "Tokens to read."),
    list_flag("-n --n-gen", "generated", "128", "Tokens to generate."),
    list_flag("-d --n-depth", "depths", "0", "Tokens that are in the context before."),
    list_flag("-t --threads", "threads", "-1", "Default: one for each physical core."),
    list_flag("-b --batch-size", "batch_size", "2048", "Most rows in a step."),
    list_flag("-ub --ubatch-size", "ubatch_size", "512", "Most rows in a step, too."),
    list_flag("-ctk --cache-type-k", "cache_type_k", "f16", "Format of cached keys.", str),
    list_flag("-ctv --cache-type-v", "cache_type_v", "f16", "Format of cached values.", str),
    click.option(
        "-r", "--repetitions", default=5, show_default=True, type=click.IntRange(1), metavar="N"
    ),
    click.option("--peer", metavar="PATH", help="A llama-bench binary to alternate with."),
    click.option("--peer-args", default="", metavar="TEXT", help="More arguments for the peer."),
)
