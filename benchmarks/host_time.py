"""The host's time for a token of steady decode with the CUDA back end. It needs no GPU.

PYTHONPATH=. python benchmarks/host_time.py [--decode-burst N]

The model has Llama 2 7B's 32 layers and vocabulary, but narrow matrices, which the host never sees.
The tests' fake driver stands in for NVIDIA's and runs no kernel, so all the time is the host's.
"""

import argparse
import random
import statistics
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from stretto.bench.random_llama import LLAMA_2_7B, random_llama
from stretto.bench.speed import Test, tokens_per_second
from stretto.loading import load_model
from tests.support.cuda.installing import installed

SHAPE = replace(LLAMA_2_7B, hidden_size=256, intermediate_size=256, heads=2)
TEST = Test(n_gen=1024)
RUNS = 5


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--decode-burst", type=int)
    keywords = {"device": "cuda", "spec_type": "none", **vars(parser.parse_args())}
    with (
        installed(interprets=False, check_races=False) as fake,
        tempfile.TemporaryDirectory() as folder,
        closing(load_model(random_llama(Path(folder), SHAPE), keywords)) as model,
    ):
        tokens_per_second(model, TEST, random.Random(0))  # which captures the graphs
        fake.calls.clear()
        speeds = [tokens_per_second(model, TEST, random.Random(run)) for run in range(RUNS)]
        calls = fake.calls.most_common()
    print(f"{1000 / statistics.median(speeds):.3f} ms a token; calls to the driver for each token:")
    for name, count in calls:
        print(f"  {name} {count / (RUNS * TEST.n_gen):.3f}")


if __name__ == "__main__":
    main()
