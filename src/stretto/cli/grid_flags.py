"""llama-bench's flags, which take lists of values. `bench` and `sweep` share them."""

from collections.abc import Callable
from typing import Any

import click

from stretto.cli.flags import flag_group

_COUNT = click.IntRange(min=0)


def list_flag(
    spellings: str, name: str, help: str, *, default: str = "", item: Any = click.STRING
) -> Callable[..., Any]:
    """Declare a flag that may be repeated, and whose every value may be a comma-separated list.

    `item` is the click type of the list's items.
    """

    def parse(context: click.Context, parameter: click.Parameter, given: tuple[str, ...]) -> Any:
        words = [word.strip() for value in given or [default] for word in value.split(",")]
        return [item.convert(word, parameter, context) for word in words if word]

    if default not in ("", "-1"):  # The help text explains a default that means "automatic".
        help += f"  [default: {default}]"
    return click.option(
        *spellings.split(), name, multiple=True, callback=parse, metavar="LIST", help=help
    )


def is_given(name: str) -> bool:
    """Whether the user typed this flag of the running command."""
    source = click.get_current_context().get_parameter_source(name)
    return source is not click.core.ParameterSource.DEFAULT


grid_flags = flag_group(
    list_flag("-m --model", "models", "The models to measure."),
    list_flag("-p --n-prompt", "n_prompt", "Tokens to prefill.", default="512", item=_COUNT),
    list_flag("-n --n-gen", "n_gen", "Tokens to decode.", default="128", item=_COUNT),
    list_flag(
        "-d --n-depth",
        "n_depth",
        "Tokens in the KV cache before the test.",
        default="0",
        item=_COUNT,
    ),
    list_flag(
        "-t --threads",
        "threads",
        "CPU threads. The default is one for each physical core.",
        default="-1",
        item=click.IntRange(min=-1),
    ),
    list_flag(
        "-b --batch-size", "batch_size", "Maximum tokens in one batch.", default="2048", item=_COUNT
    ),
    list_flag(
        "-ub --ubatch-size",
        "ubatch_size",
        "Maximum tokens in one forward pass.",
        default="512",
        item=_COUNT,
    ),
    list_flag("-ctk --cache-type-k", "cache_type_k", "KV cache type for keys.", default="f16"),
    list_flag("-ctv --cache-type-v", "cache_type_v", "KV cache type for values.", default="f16"),
    click.option(
        "-r",
        "--repetitions",
        default=5,
        show_default=True,
        type=click.IntRange(1),
        metavar="N",
        help="How many times each test is run.",
    ),
    click.option("--peer", metavar="PATH", help="A llama-bench binary to run in alternation."),
    click.option("--peer-args", default="", metavar="TEXT", help="More arguments for the peer."),
)
