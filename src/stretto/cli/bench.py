"""`stretto bench`: llama-bench's flags and fields, with the machine's limits and a peer."""

import itertools
import logging
import shlex
from collections.abc import Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import click

from stretto.base.settings import SpeculationSettings
from stretto.bench.report import FORMATS, Result, markdown
from stretto.cli.flags import (
    EXISTING_FILE,
    adapter_flags,
    cluster_flags,
    device_flags,
    draft_flags,
    gpu_flags,
    lossy_flags,
    memory_flags,
)
from stretto.cli.grid_flags import grid_flags, is_given
from stretto.cli.sections import SectionedCommand
from stretto.cli.tune import tune_once

log = logging.getLogger(__name__)


@click.command(cls=SectionedCommand)
@click.argument("arguments", nargs=-1, metavar="[MODEL]...")
@grid_flags
@click.option(
    "-o",
    "--output",
    default="md",
    show_default=True,
    type=click.Choice(list(FORMATS)),
    help="The format in which results are printed.",
)
@click.option(
    "--prompts",
    "prompts_file",
    type=EXISTING_FILE,
    help="Answer this file's prompts with and without speculative decoding, in -n tokens each. "
    "Each line is plain text or JSON.",
)
@click.option(
    "--temp",
    "--temperature",
    "temperature",
    type=float,
    metavar="X",
    help="The temperature for --prompts.  [default: 0]",
)
@click.option("-s", "--seed", type=int, metavar="N", help="The seed for --prompts.")
@click.option("--profile", is_flag=True, help="Add the time of each kind of op, beside its limit.")
@adapter_flags
@draft_flags
@memory_flags
@lossy_flags
@device_flags
@gpu_flags
@cluster_flags
def bench(
    arguments: tuple[str, ...],
    models: list[str],
    output: str,
    prompts_file: Path | None,
    profile: bool,
    **flags: Any,
) -> None:
    """Measure the speed of prefill (pp) and decode (tg), in tokens a second."""
    models = [*arguments, *models]
    if not models:
        raise click.UsageError("name a model, as an argument or with -m")
    if profile and (prompts_file or output == "csv"):
        raise click.UsageError("--profile excludes --prompts and -o csv; leave one out")
    sampling = {name: flags.pop(name) for name in ("temperature", "seed")}
    if prompts_file:
        results = _prompt_results(models, prompts_file, sampling, **flags)
    else:
        speculation = {name: flags[name] for name in SpeculationSettings.names()}
        if any(value not in (None, "none") for value in (speculation | sampling).values()):
            log.warning("flags for speculation and sampling have no effect without --prompts")
        SpeculationSettings().changed(speculation)  # A wrong value is still an error.
        results = _speed_results(models, profile, **_without_speculation(flags))
    if output == "md":
        cache_types = {name.lower() for name in (*flags["cache_type_k"], *flags["cache_type_v"])}
        lines: Iterable[str] = markdown(results, with_types=cache_types != {"f16"})
    else:
        lines = FORMATS[output](results)
    for line in lines:
        click.echo(line)


def _without_speculation(keywords: dict[str, Any]) -> dict[str, Any]:
    return keywords | dict.fromkeys(SpeculationSettings.names()) | {"spec_type": "none"}


def _combinations(keywords: dict[str, Any]) -> list[dict[str, Any]]:
    """Expand the keywords that are lists. All are checked, and tuned for, before any is timed."""
    from stretto.config import Config

    lists = [value if isinstance(value, list) else [value] for value in keywords.values()]
    cells = [dict(zip(keywords, values, strict=True)) for values in itertools.product(*lists)]
    placements = [Config.from_keywords(cell).settings.placement for cell in cells]
    for cpu_target in {placement.cpu_target for placement in placements}:
        tune_once(cpu_target)
    return cells


def _prompt_results(
    models: list[str], path: Path, sampling: dict[str, Any], /, n_gen: list[int], **keywords: Any
) -> Iterator[Result]:
    """Time a file of prompts with and without speculation."""
    from stretto.bench.prompts import compare, read_prompts
    from stretto.loading import load_model

    prompts = read_prompts(path)
    for name in ("n_prompt", "n_depth", "repetitions", "peer", "peer_args"):
        del keywords[name]
        if is_given(name):
            raise click.UsageError("--prompts excludes -p, -d, -r and --peer; leave those out")
    if len(n_gen) != 1 or n_gen[0] < 2:
        raise click.UsageError("with --prompts, -n takes one length of 2 or more")
    options = sampling | {"max_tokens": n_gen[0], "temperature": sampling["temperature"] or 0}
    for source, cell in itertools.product(models, _combinations(keywords)):
        with (
            closing(load_model(source, cell)) as speculative,
            closing(load_model(source, _without_speculation(cell))) as plain,
        ):
            yield from compare(plain, speculative, prompts, options)


def _speed_results(
    models: list[str],
    with_profile: bool,
    /,
    n_prompt: list[int],
    n_gen: list[int],
    n_depth: list[int],
    repetitions: int,
    peer: str | None,
    peer_args: str,
    **keywords: Any,
) -> Iterator[Result]:
    """Time llama-bench's tests on random tokens."""
    from stretto.bench.peer import Peer
    from stretto.bench.profile import profile
    from stretto.bench.speed import Test, measure, measure_limit, roofline_of
    from stretto.loading import load_model

    tests: list[Test] = []
    for depth in n_depth:
        tests += (Test(n_prompt=size, n_depth=depth) for size in n_prompt if size)
        tests += (Test(n_gen=size, n_depth=depth) for size in n_gen if size)
    if not tests:
        raise click.UsageError("there is nothing to measure; give -p or -n a size above 0")
    if peer_args and not peer:
        raise click.UsageError("--peer-args needs --peer")
    peer_program = Peer(peer, shlex.split(peer_args)) if peer else None
    keywords["ctx_size"] = max(test.context for test in tests)
    for source, cell in itertools.product(models, _combinations(keywords)):
        with closing(load_model(source, cell)) as model, closing(roofline_of(model)) as roofline:
            for test in tests:
                result = measure(model, test, repetitions, roofline, peer_program)
                if with_profile:
                    result["profile"] = profile(model, test, measure_limit(roofline, test))
                yield result
