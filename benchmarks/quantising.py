"""Compare Stretto's quantised files with llama-quantize's: KL divergence, size, time and memory.

python quantising.py MODEL-F16.gguf TYPE... --peer llama.cpp/build/bin --text eval.txt --folder DIR
    [--calibration sample.txt]

With a calibration text, the peer gets an importance matrix from the same text. DIR keeps the files
and the results, and a later run skips what is there.
"""

import argparse
import json
import multiprocessing
import os
import subprocess
import time
from pathlib import Path

import numpy as np
from servers import STRETTO

from stretto import LLM

CHUNK_TOKENS = 512
FIRST_SCORED = 16  # Predictions from less context than this say little.


def timed(command):
    """Run a command, and return what it took."""
    start = time.perf_counter()
    process = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command[0]} failed")
    return {
        "seconds": round(time.perf_counter() - start, 1),
        "cpu_seconds": round(usage.ru_utime + usage.ru_stime, 1),
        "peak_mb": usage.ru_maxrss * 1024 // 10**6,
    }


def log_probabilities(path, options):
    """For chunks from all over the text, the model's prediction at each scored position."""
    with LLM(path, ctx_size=CHUNK_TOKENS, threads=options.threads, spec_type="none") as llm:
        bos = llm.tokenize("", add_special=True)
        tokens = llm.tokenize(options.text.read_text())
        for start in np.linspace(0, len(tokens) - CHUNK_TOKENS, options.scored_chunks).astype(int):
            logits = llm.logits([*bos, *tokens[start:]][:CHUNK_TOKENS])[FIRST_SCORED:]
            logits -= logits.max(axis=1, keepdims=True)
            yield logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def divergence(path, options):
    stored = options.folder / "reference.npy"
    if not stored.exists():
        np.save(stored, np.stack(list(log_probabilities(options.model, options))))
    pairs = zip(np.load(stored, mmap_mode="r"), log_probabilities(path, options), strict=True)
    return float(np.mean([(np.exp(p) * (p - q)).sum(axis=1) for p, q in pairs]))


def result_of(path, command, options=None):
    """Make the file unless it exists, and with `options` score it."""
    record = path.with_suffix(".json")
    result = json.loads(record.read_text()) if record.exists() else {}
    if not path.exists():
        # A child's peak memory starts from its parent's, and this process has held whole models.
        with multiprocessing.get_context("spawn").Pool(1) as fresh:
            result = fresh.apply(timed, [command])
        record.write_text(json.dumps(result))
    if options and "kl" not in result:
        result |= {"bytes": path.stat().st_size, "kl": divergence(path, options)}
        record.write_text(json.dumps(result))
    print(path.stem, result, flush=True)
    return result


def compare(type, options):
    label = f"{type}-calibrated" if options.calibration else type
    ours = options.folder / f"stretto-{label}.gguf"
    theirs = options.folder / f"peer-{label}.gguf"
    threads = ["-t", options.threads]
    convert = [*STRETTO, "convert", options.model, "-o", ours, "--type", type, *threads]
    quantize = [options.peer / "llama-quantize"]
    if options.calibration:
        chunks = ["--chunks", options.calibration_chunks]
        imatrix = options.folder / "imatrix.gguf"
        measure = [options.peer / "llama-imatrix", "-m", options.model, "-f", options.calibration]
        result_of(imatrix, [*measure, "-o", imatrix, "--no-ppl", *chunks, *threads])
        convert += ["--calibration", options.calibration, *chunks]
        quantize += ["--imatrix", imatrix]
    own = result_of(ours, convert, options)
    peer = result_of(theirs, [*quantize, options.model, theirs, type, options.threads], options)
    ratios = (f"{key} {own[key] / peer[key]:.3f}x" for key in own if key in peer)
    print(f"{label}: {', '.join(ratios)}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("types", nargs="+")
    for flag in ("--peer", "--text", "--folder"):
        parser.add_argument(flag, type=Path, required=True)
    parser.add_argument("--calibration", type=Path)
    parser.add_argument("--calibration-chunks", type=int, default=8)
    parser.add_argument("--scored-chunks", type=int, default=3)
    parser.add_argument("--threads", type=int, default=2)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    for type in options.types:
        compare(type, options)


if __name__ == "__main__":
    main()
