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
from stretto.bench.sweep.report import Params, Run, timestamp

log = logging.getLogger(__name__)

# A rough model of a cell's duration. Only its proportions matter: measured cells set the scale.
_START_SECONDS = 3
_BYTES_PER_THREAD_SECOND = 2e10
_PREFILL_TOKENS_PER_DECODE_TOKEN = 8


def run_cells(cells: Sequence[Cell], report: dict[str, Any], path: Path, timeout: float) -> int:
    """Measure the cells that `report` lacks, and save it after each. Return how many failed."""
    stored = {run.params.key: run.elapsed_s for run in map(Run.model_validate, report["runs"])}
    timed: list[tuple[Cell, float]] = []
    waiting = []
    for cell in cells:
        key = Params.model_validate(cell.params).key
        if key in stored:
            timed.append((cell, stored[key]))
        else:
            waiting.append(cell)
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
            log.info("  %s", ", ".join(map(_summary, record["parsed"])))
    return len(cells) - len(timed)


def seconds_left(timed: Sequence[tuple[Cell, float]], waiting: Sequence[Cell]) -> float | None:
    """Estimate the time of the waiting cells from the seconds that others took, if any did."""
    predicted = sum(_rough_seconds(cell) for cell, _ in timed)
    if not predicted:
        return None
    measured = sum(seconds for _, seconds in timed)
    return measured / predicted * sum(map(_rough_seconds, waiting))


def _rough_seconds(cell: Cell) -> float:
    if cell.model.error:
        return 0
    flags = cell.flags
    tests = [size for size in (flags["n_prompt"], flags["n_gen"]) if size]
    prefill_tokens = flags["n_prompt"] + len(tests) * flags["n_depth"]
    passes = flags["n_gen"] + prefill_tokens / _PREFILL_TOKENS_PER_DECODE_TOKEN
    bytes_read = flags["repetitions"] * passes * cell.model.size
    return float(_START_SECONDS + bytes_read / _BYTES_PER_THREAD_SECOND / flags["threads"])


def _measure(cell: Cell, settings: dict[str, Any], timeout: float) -> dict[str, Any]:
    """Run one cell, and return its record for the report."""
    flags = {"model": cell.model.path, **cell.flags, **settings, "output": "json"}
    arguments = ["bench", *children.as_arguments(flags)]
    start = time.perf_counter()
    if cell.model.error:
        command = [*children.PROGRAM, *arguments]
        done = subprocess.CompletedProcess(command, 1, stdout="", stderr=f"{cell.model.error}\n")
    else:
        done = children.run(arguments, timeout or None)
    parsed = []
    if done.returncode == 0:
        try:
            parsed = json.loads(done.stdout)
        except ValueError:
            done.returncode = 1
            done.stderr += "the output is not JSON\n"
    return {
        "timestamp_utc": timestamp(),
        "command": done.args,
        "returncode": done.returncode,
        "stdout": done.stdout,
        "stderr": done.stderr,
        "parsed": parsed,
        "params": cell.params,
        "elapsed_s": round(time.perf_counter() - start, 3),
    }


def _title(cell: Cell) -> str:
    model = cell.model
    flags = cell.flags
    if model.repo:
        title = f"{Path(model.repo).name} {model.quant or ''}".strip()
    else:
        title = Path(model.path).name
    title += " -t {threads} -b {batch_size} -ub {ubatch_size}".format(**flags)
    title += " -p {n_prompt} -n {n_gen}".format(**flags)
    if flags["n_depth"]:
        title += f" -d {flags['n_depth']}"
    cache = cache_name(flags["cache_type_k"], flags["cache_type_v"])
    if cache != "f16":
        title += f", {cache} cache"
    return title


def _summary(result: dict[str, Any]) -> str:
    ratio = f" ({result['ratio']:.2f}x the peer)" if "ratio" in result else ""
    return f"{result['test']} {result['avg_ts']:.2f} t/s{ratio}"
