"""`stretto bench`: llama-bench's flags and fields, with the machine's limits and a peer."""

import itertools
import logging
import shlex
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from stretto.base.settings import DRAFTING, Settings
from stretto.bench.report import FORMATS
from stretto.cli.flags import (
    EXISTING_FILE,
    device_flags,
    draft_flags,
    lossy_flags,
    memory_flags,
    read_text,
)

log = logging.getLogger(__name__)


def _list_flag(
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


@click.command()
@click.argument("arguments", nargs=-1, metavar="[MODEL]...")
@_list_flag("-m --model", "models", "", "The models.", str)
@_list_flag("-p --n-prompt", "prompts", "512", "Tokens to read.")
@_list_flag("-n --n-gen", "generated", "128", "Tokens to generate.")
@_list_flag("-d --n-depth", "depths", "0", "Tokens that are in the context before.")
@_list_flag("-t --threads", "threads", "-1", "Default: one for each physical core.")
@_list_flag("-b --batch-size", "batch_size", "2048", "Most rows in a step.")
@_list_flag("-ub --ubatch-size", "ubatch_size", "512", "Most rows in a step, too.")
@_list_flag("-ctk --cache-type-k", "cache_type_k", "f16", "Format of cached keys.", str)
@_list_flag("-ctv --cache-type-v", "cache_type_v", "f16", "Format of cached values.", str)
@click.option(
    "-r", "--repetitions", default=5, show_default=True, type=click.IntRange(1), metavar="N"
)
@click.option("-o", "--output", default="md", show_default=True, type=click.Choice(list(FORMATS)))
@click.option("--peer", metavar="PATH", help="A llama-bench binary to alternate with.")
@click.option("--peer-args", default="", metavar="TEXT", help="More arguments for the peer.")
@click.option(
    "--prompts",
    "prompts_file",
    type=EXISTING_FILE,
    help="Answer these, -n tokens each, with and without speculation. JSON lines or text.",
)
@click.option(
    "--temp",
    "--temperature",
    "temperature",
    type=float,
    metavar="X",
    help="For those; 0 by default.",
)
@click.option("-s", "--seed", type=int, metavar="N", help="For those.")
@draft_flags
@memory_flags
@lossy_flags
@device_flags
def bench(output: str, prompts_file: Path | None, **flags: Any) -> None:
    """Measure prompt reading (pp) and text generation (tg), in tokens a second."""
    sampling = {"temperature": flags.pop("temperature"), "seed": flags.pop("seed")}
    if prompts_file:
        results = _prompt_results(prompts_file, sampling, **flags)
    else:
        given = flags | sampling
        if any(given[name] not in (None, "none") for name in (*DRAFTING, *sampling)):
            log.warning("flags for drafts and sampling have no effect without --prompts")
        Settings().changed({name: flags[name] for name in DRAFTING})
        results = _results(**_undrafted(flags))
    for line in FORMATS[output](results):
        click.echo(line)


def _undrafted(keywords: dict[str, Any]) -> dict[str, Any]:
    return keywords | dict.fromkeys(DRAFTING) | {"spec_type": "none"}


def _cells(keywords: dict[str, Any]) -> list[dict[str, Any]]:
    from stretto.api import split_keywords

    lists = [value if isinstance(value, list) else [value] for value in keywords.values()]
    cells = [dict(zip(keywords, cell, strict=True)) for cell in itertools.product(*lists)]
    for cell in cells:
        split_keywords(cell)  # A mistake shows before the first minutes are spent.
    return cells


def _prompt_results(
    path: Path,
    sampling: dict[str, Any],
    arguments: tuple[str, ...],
    models: list[str],
    **keywords: Any,
) -> Iterator[dict[str, Any]]:
    from stretto.api import load_model
    from stretto.bench.prompts import compare, parse_prompts

    prompts, generated = parse_prompts(read_text(path), str(path)), keywords.pop("generated")
    source = click.get_current_context().get_parameter_source
    for name in ("prompts", "depths", "repetitions", "peer", "peer_args"):
        del keywords[name]
        if source(name) is not click.core.ParameterSource.DEFAULT:
            raise click.UsageError("--prompts excludes -p, -d, -r and --peer")
    if not (models or arguments) or len(generated) != 1 or generated[0] < 2:
        raise click.UsageError("name a model with -m, and one length of 2 or more with -n")
    options = sampling | {"max_tokens": generated[0], "temperature": sampling["temperature"] or 0}
    for name, cell in itertools.product([*arguments, *models], _cells(keywords)):
        with (
            closing(load_model(name, cell)) as drafting,
            closing(load_model(name, _undrafted(cell))) as plain,
        ):
            yield from compare(plain, drafting, prompts, options)


def _results(
    arguments: tuple[str, ...],
    models: list[str],
    prompts: list[int],
    generated: list[int],
    depths: list[int],
    repetitions: int,
    peer: str | None,
    peer_args: str,
    **keywords: Any,
) -> Iterator[dict[str, Any]]:
    from stretto.api import load_model
    from stretto.bench.limits import MachineLimits
    from stretto.bench.peer import Peer
    from stretto.bench.speed import Test, measure

    sizes = [(n, 0) for n in prompts if n] + [(0, n) for n in generated if n]
    tests = [Test(*size, depth) for depth in depths for size in sizes]
    if not (tests and (models or arguments)) or (peer_args and not peer):
        raise click.UsageError(
            "name a model with -m, a size with -p or -n, and --peer with --peer-args"
        )
    other = Peer(peer, shlex.split(peer_args)) if peer else None
    keywords["ctx_size"] = max(test.context for test in tests)
    for source, cell in itertools.product([*arguments, *models], _cells(keywords)):
        with (
            closing(load_model(source, cell)) as model,
            closing(MachineLimits(model.plan.target, model.plan.threads)) as limits,
        ):
            yield from (measure(model, test, repetitions, limits, other) for test in tests)
