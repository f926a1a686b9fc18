"""Running a sweep's cells, each as a `stretto bench` of its own, so that a crash costs one cell."""

import json
import logging
import subprocess
import time
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from stretto.base.documents import write_json
from stretto.bench import children
from stretto.bench.report import cache_name
from stretto.bench.sweep.grid import Cell
from stretto.bench.sweep.report import Params, Run, now

log = logging.getLogger(__name__)

# A first guess at a cell's seconds. Only the proportions matter: measured cells set the scale.
_START_SECONDS, _BYTES_A_SECOND, _PROMPT_SPEED_UP = 3, 2e10, 8


def _guess(cell: Cell) -> float:
    if cell.subject.error:
        return 0
    flags = cell.flags
    read = flags["n_prompt"] + flags["n_depth"] * (bool(flags["n_prompt"]) + bool(flags["n_gen"]))
    passes = flags["repetitions"] * (flags["n_gen"] + read / _PROMPT_SPEED_UP)
    return float(_START_SECONDS + passes * cell.subject.size / _BYTES_A_SECOND / flags["threads"])


def seconds_left(timed: Sequence[tuple[Cell, float]], waiting: Sequence[Cell]) -> float | None:
    guessed = sum(_guess(cell) for cell, _ in timed)
    return sum(s for _, s in timed) / guessed * sum(map(_guess, waiting)) if guessed else None


def run_cells(cells: Sequence[Cell], report: dict[str, Any], path: Path, timeout: float) -> int:
    """Add the cells that `report` lacks, saving it after each. Returns how many failed."""
    done = {run.params.key: run.elapsed_s for run in map(Run.model_validate, report["runs"])}
    keyed = [(cell, Params.model_validate(cell.params).key) for cell in cells]
    timed = [(cell, done[key]) for cell, key in keyed if key in done]
    waiting = [cell for cell, key in keyed if key not in done]
    if timed:
        log.info("resuming %s: %d of %d cells are done", path, len(timed), len(cells))
    write_json(path, report)
    while waiting:
        left = seconds_left(timed, waiting)
        estimate = "" if left is None else f"; about {timedelta(seconds=round(left))} left"
        cell = waiting.pop(0)
        log.info("[%d/%d] %s%s", len(cells) - len(waiting), len(cells), _title(cell), estimate)
        record = _measure(cell, report["settings"], timeout)
        record["run_index"] = len(report["runs"])
        report["runs"].append(record)
        write_json(path, report)
        if record["returncode"]:
            log.warning("  failed: %s", children.last_line(record["stderr"]))
        else:
            timed.append((cell, record["elapsed_s"]))
            log.info("  %s", ", ".join(map(_figure, record["parsed"])))
    return len(cells) - len(timed)


def _measure(cell: Cell, settings: dict[str, Any], timeout: float) -> dict[str, Any]:
    flags = {"model": cell.subject.path, **cell.flags, **settings, "output": "json"}
    arguments, start = ["bench", *children.words(flags)], time.perf_counter()
    if error := cell.subject.error:
        done = subprocess.CompletedProcess([*children.PROGRAM, *arguments], 1, "", f"{error}\n")
    else:
        done = children.run(arguments, timeout or None)
    try:
        parsed = [] if done.returncode else json.loads(done.stdout)
    except ValueError:
        parsed, done.returncode, done.stderr = [], 1, f"{done.stderr}the output is not JSON\n"
    return {
        "timestamp_utc": now(),
        "command": done.args,
        "returncode": done.returncode,
        "stdout": done.stdout,
        "stderr": done.stderr,
        "parsed": parsed,
        "params": cell.params,
        "elapsed_s": round(time.perf_counter() - start, 3),
    }


def _title(cell: Cell) -> str:
    model, flags = cell.subject, cell.flags
    name = f"{Path(model.repo).name} {model.quant or ''}" if model.repo else Path(model.path).name
    title = "{} -t {threads} -b {batch_size} -ub {ubatch_size} -p {n_prompt} -n {n_gen}"
    cache = cache_name(flags["cache_type_k"], flags["cache_type_v"])
    title += " -d {n_depth}" * bool(flags["n_depth"]) + f", {cache} cache" * (cache != "f16")
    return title.format(name.strip(), **flags)


def _figure(result: dict[str, Any]) -> str:
    ratio = f" ({result['ratio']:.2f}x the peer)" if "ratio" in result else ""
    return f"{result['test']} {result['avg_ts']:.2f} t/s{ratio}"
