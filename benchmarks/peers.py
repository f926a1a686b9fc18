"""Time Stretto against several peers, as a table and a chart.

python benchmarks/peers.py CHART.png --peer "NAME=PATH [ARGUMENTS]"... MODEL...   (needs matplotlib)

Each round runs every engine once. A name that is given twice counts with its better median. With
`--cpu-target avx2`, give peers that were built for AVX2. Stretto is tuned first if need be.
"""

import argparse
import random
import shlex
import statistics
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import matplotlib.pyplot as plt

from stretto.bench.peer import Peer
from stretto.bench.speed import Test, measure_limit, roofline_of, share_of_limit, tokens_per_second
from stretto.cli.tune import tune_once
from stretto.loading import load_model

TITLES = {"pp": "Prefill", "tg": "Decode"}
COLOURS = ("#1f6feb", "#8c959f", "#c9d1d9")  # for Stretto, the first peer, and any others


def compare(model, roofline, test, peers, rounds):
    """Return each engine's median speed, and Stretto's share of the machine's limit."""
    rng = random.Random(0)
    tokens_per_second(model, Test(min(test.n_prompt, 512), min(test.n_gen, 8)), rng)  # to warm up
    ours = []
    theirs = defaultdict(list)
    ceilings = []
    for _ in range(rounds):
        ceilings.append(measure_limit(roofline, test))
        ours.append(tokens_per_second(model, test, rng))
        for name, peer in peers:
            speed = peer.tokens_per_second(model, test.n_prompt, test.n_gen, test.n_depth)
            theirs[name, peer].append(speed)
    speeds = {"Stretto": statistics.median(ours)}
    for (name, _), samples in theirs.items():
        speeds[name] = max(speeds.get(name, 0), statistics.median(samples))
    share = share_of_limit(model, test, speeds["Stretto"], statistics.median(ceilings))["share"]
    return speeds, share


def speed_text(speed):
    return f"{speed:.1f}" if speed < 100 else f"{speed:.0f}"


def parse_peer(text):
    name, _, command = text.partition("=")
    path, *arguments = shlex.split(command)
    return name, Peer(path, arguments)


def draw(results, chart):
    """Draw `results[test][model][engine]`. Each model's bars are scaled to its fastest engine."""
    num_models = len(next(iter(results.values())))
    height = 0.9 + 0.62 * num_models
    figure, panels = plt.subplots(
        1, len(results), figsize=(9, height), sharey=True, squeeze=False, layout="constrained"
    )
    panels = panels[0]
    for axes, (test, models) in zip(panels, results.items(), strict=True):
        names = list(next(iter(models.values())))
        for number, name in enumerate(names):
            offset = (number + 0.5) * 0.8 / len(names) - 0.4
            places = [row + offset for row in range(num_models)]
            lengths = [speeds[name] / max(speeds.values()) for speeds in models.values()]
            colour = COLOURS[min(number, len(COLOURS) - 1)]
            bars = axes.barh(places, lengths, 0.75 / len(names), color=colour, label=name)
            texts = [speed_text(speeds[name]) for speeds in models.values()]
            axes.bar_label(bars, texts, padding=3, fontsize=8.5)
        axes.set(xticks=[], xlim=(0, 1.14))
        axes.set_title(f"{TITLES[test[:2]]} ({test}), tok/s", loc="left", fontsize=11)
        axes.set_yticks(range(len(models)), models)
        axes.tick_params(left=False)
        axes.spines[:].set_visible(False)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(chart, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("chart")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--peer", action="append", type=parse_peer, required=True)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--cpu-target", default="native")
    parser.add_argument("-p", "--n-prompt", type=int, default=512, help="0 leaves prefill out")
    parser.add_argument("-n", "--n-gen", type=int, default=128, help="0 leaves decode out")
    given = parser.parse_args()
    tests = [Test(n_prompt=given.n_prompt)] if given.n_prompt else []
    tests += [Test(n_gen=given.n_gen)] if given.n_gen else []
    context = max(test.context for test in tests)
    keywords = {"ctx_size": context, "spec_type": "none", "cpu_target": given.cpu_target}
    tune_once(given.cpu_target)
    results = defaultdict(dict)
    for path in map(Path, given.models):
        with (
            closing(load_model(path, keywords)) as model,
            closing(roofline_of(model)) as roofline,
        ):
            for test in tests:
                speeds, share = compare(model, roofline, test, given.peer, given.rounds)
                results[test.name][path.stem] = speeds
                ours, *theirs = speeds.values()
                cells = " ".join(f"{name} {speed:.1f}" for name, speed in speeds.items())
                ratio = f"{ours / max(theirs):.2f}x, {share:.0%} of the limit"
                print(f"{path.stem} {test.name}: {cells}; {ratio}", flush=True)
    draw(results, given.chart)


if __name__ == "__main__":
    main()
