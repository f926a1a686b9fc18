"""`stretto tune`, and the ways in which other commands run it by themselves."""

import logging
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

import click

from stretto.base.settings import PlacementSettings
from stretto.base.tuning import Tuning, forget_tuning, should_tune, store_tuning
from stretto.bench import children
from stretto.cli.flags import flags_named

if TYPE_CHECKING:
    from stretto.bench.tuner import Finding

log = logging.getLogger(__name__)

_IDLE_SECONDS = 15.0  # before the first attempt; each later one waits twice as long
_IDLE_POLL_SECONDS = 1.0
_POLL_SECONDS = 0.02  # during an attempt
_TIMEOUT_SECONDS = 120


@click.command()
@click.option("--forget", is_flag=True, help="Delete the stored choices, and measure nothing.")
@flags_named("cpu_target")
def tune(forget: bool, **keywords: Any) -> None:
    """Find the fastest settings of the kernels for this processor, in a few seconds.

    Models that are loaded afterwards use them. No answer changes.
    """
    from stretto.bench import tuner
    from stretto.jit.targets import choose_target

    name = cpu_target_in(keywords)
    if forget:
        forget_tuning(name)
        return
    tuning = tuner.tune(name, lambda finding: click.echo(_line(finding), err=True))
    target = choose_target(name, tuning)
    tile = target.integer_tile
    click.echo(
        f"{target.name}: {PlacementSettings(cpu_target=name).workers} threads, "
        f"tile {tile.rows} x {tile.columns}, "
        f"{target.integer_pass_rows} streamed rows, {target.streams} streams, "
        f"prefetch {target.prefetch_distance} bytes ahead at level {target.prefetch_level}"
    )


def _line(finding: "Finding") -> str:
    speedups = ", ".join(f"{name} {speedup:.2f}x" for name, speedup in finding.speedups.items())
    candidate = f"{finding.choice.replace('_', ' ')} {finding.value}"
    return f"{candidate:<24} {speedups}{'  chosen' if finding.is_chosen else ''}"


def cpu_target_in(keywords: Mapping[str, Any]) -> str:
    """The value of --cpu-target among a command's flags, where None is a flag not given."""
    return PlacementSettings().changed({"cpu_target": keywords.get("cpu_target")}).cpu_target


def _arguments(cpu_target: str) -> list[str]:
    return ["tune", "--cpu-target", cpu_target]


def tune_once(cpu_target: str) -> None:
    """Tune now if that has never been done. A child does it, so that no failure ends this one."""
    if not should_tune(cpu_target):
        return
    log.info("tuning the kernels for this processor, once; it takes a few seconds")
    child = children.run(_arguments(cpu_target), _TIMEOUT_SECONDS)
    if child.returncode and should_tune(cpu_target):
        log.info("%s; run `stretto tune` to try again", children.last_line(child.stderr))
        with suppress(OSError):
            store_tuning(cpu_target, Tuning())  # On a busy machine, every command would try.


@contextmanager
def tuning_when_idle(cpu_target: str, is_busy: Callable[[], bool]) -> Iterator[None]:
    """Within the block, tune in the background if that has never been done and nothing is busy."""
    has_ended = threading.Event()
    thread = threading.Thread(
        target=_tune_when_idle, args=(cpu_target, is_busy, has_ended), name="stretto-tuner"
    )
    thread.start()
    try:
        yield
    finally:
        has_ended.set()
        thread.join()


def _tune_when_idle(
    cpu_target: str, is_busy: Callable[[], bool], has_ended: threading.Event
) -> None:
    """Work that arrives ends the attempt at once, so that no answer waits for it."""

    patience = _IDLE_SECONDS
    idle_since = time.monotonic()
    while not has_ended.wait(min(patience, _IDLE_POLL_SECONDS)):
        if is_busy():
            idle_since = time.monotonic()
        if time.monotonic() - idle_since < patience:
            continue
        if not should_tune(cpu_target):
            return
        arguments = _arguments(cpu_target)
        with suppress(OSError), children.started(arguments, subprocess.DEVNULL) as child:
            while child.poll() is None and not is_busy() and not has_ended.is_set():
                has_ended.wait(_POLL_SECONDS)
        patience *= 2
        idle_since = time.monotonic()
