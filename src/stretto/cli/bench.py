"""`stretto bench`: llama-bench's flags and fields, with the machine's limits and a peer."""

import itertools
import logging
import shlex
from collections.abc import Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import click

from stretto.base.files import read_text
from stretto.base.settings import SpeculationSettings
from stretto.bench.report import FORMATS, markdown
from stretto.cli.flags import (
    EXISTING_FILE,
    cluster_flags,
    device_flags,
    draft_flags,
    gpu_flags,
    lossy_flags,
    memory_flags,
)
from stretto.cli.grid_flags import grid_flags, is_given

log = logging.getLogger(__name__)


@click.command()
@click.argument("arguments", nargs=-1, metavar="[MODEL]...")
@grid_flags
@click.option("-o", "--output", default="md", show_default=True, type=click.Choice(list(FORMATS)))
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
@click.option("--profile", is_flag=True, help="Add the time of each op, beside its limit.")
@draft_flags
@memory_flags
@lossy_flags
@device_flags
@gpu_flags
@cluster_flags
def bench(output: str, prompts_file: Path | None, profile: bool, **flags: Any) -> None:
    """Measure prompt reading (pp) and text generation (tg), in tokens a second."""
    sampling = {"temperature": flags.pop("temperature"), "seed": flags.pop("seed")}
    if profile and (prompts_file or output == "csv"):
        raise click.UsageError("--profile excludes --prompts and -o csv")
    if prompts_file:
        results = _prompt_results(prompts_file, sampling, **flags)
    else:
        given = flags | sampling
        if any(
            given[name] not in (None, "none") for name in (*SpeculationSettings.names(), *sampling)
        ):
            log.warning("flags for drafts and sampling have no effect without --prompts")
        SpeculationSettings().changed({name: flags[name] for name in SpeculationSettings.names()})
        results = _results(profile, **_undrafted(flags))
    types = {name.lower() for name in (*flags["cache_type_k"], *flags["cache_type_v"])}
    show = partial(markdown, with_types=types != {"f16"}) if output == "md" else FORMATS[output]
    for line in show(results):
        click.echo(line)


def _undrafted(keywords: dict[str, Any]) -> dict[str, Any]:
    return keywords | dict.fromkeys(SpeculationSettings.names()) | {"spec_type": "none"}


def _cells(keywords: dict[str, Any]) -> list[dict[str, Any]]:
    from stretto.config import Config

    lists = [value if isinstance(value, list) else [value] for value in keywords.values()]
    cells = [dict(zip(keywords, cell, strict=True)) for cell in itertools.product(*lists)]
    for cell in cells:
        Config.from_keywords(cell)  # A mistake shows before the first minutes are spent.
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
    for name in ("prompts", "depths", "repetitions", "peer", "peer_args"):
        del keywords[name]
        if is_given(name):
            raise click.UsageError("--prompts excludes -p, -d, -r and --peer")
    if not (models or arguments) or len(generated) != 1 or generated[0] < 2:
        raise click.UsageError("name a model with -m, and one length of 2 or more with -n")
    options = sampling | {"max_tokens": generated[0], "temperature": sampling["temperature"] or 0}
    for name, cell in itertools.product([*arguments, *models], _cells(keywords)):
        with (
            closing(load_model(name, cell)) as drafting,
            closing(load_model(name, _undrafted(cell))) as plain,
        ):
            types = {
                "type_k": plain.settings.lossy.cache_type_k,
                "type_v": plain.settings.lossy.cache_type_v,
            }
            yield from (each | types for each in compare(plain, drafting, prompts, options))


def _results(
    profiles: bool,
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
    from stretto.bench.peer import Peer
    from stretto.bench.profile import profile
    from stretto.bench.speed import Test, limits_of, measure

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
            closing(limits_of(model)) as limits,
        ):
            for test in tests:
                limit = limits.peak if test.prompt else limits.read_bandwidth
                result = measure(model, test, repetitions, limits, other)
                yield result | ({"profile": profile(model, test, limit())} if profiles else {})
