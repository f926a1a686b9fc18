"""Stretto against several peers, as a table and a chart.

python benchmarks/peers.py CHART.png --peer "NAME=PATH [ARGUMENTS]"... MODEL...   (needs matplotlib)

Each round runs every contestant once. A name that is given twice counts with its better median.
"""

import argparse
import random
import shlex
import statistics
from collections import defaultdict
from contextlib import closing
from pathlib import Path

import matplotlib.pyplot as plt

from stretto.api import load_model
from stretto.bench.peer import Peer
from stretto.bench.speed import Test, roofline_of, share_of_limit, tokens_per_second

TITLES = {"pp": "Reading a prompt", "tg": "Generating"}


def compare(model, limits, test, peers, rounds):
    """The median speed of each contestant, and Stretto's share of the machine's limit."""
    rng, ours, theirs, ceilings = random.Random(0), [], defaultdict(list), []
    tokens_per_second(model, Test(test.n_prompt, min(test.n_gen, 8), 0), rng)
    for _ in range(rounds):
        ceilings.append(limits.peak() if test.n_prompt else limits.read_bandwidth())
        ours.append(tokens_per_second(model, test, rng))
        for name, peer in peers:
            speed = peer.tokens_per_second(model, test.n_prompt, test.n_gen, test.n_depth)
            theirs[name, peer].append(speed)
    speeds = {"Stretto": statistics.median(ours)}
    for (name, _), found in theirs.items():
        speeds[name] = max(speeds.get(name, 0), statistics.median(found))
    share = share_of_limit(model, test, speeds["Stretto"], statistics.median(ceilings))["share"]
    return speeds, share


def draw(results, chart):
    """Each model's bars are scaled to its fastest contestant, and labelled in tokens a second."""
    height = 0.9 + 0.62 * len(next(iter(results.values())))
    figure, panels = plt.subplots(1, 2, figsize=(9, height), sharey=True, layout="constrained")
    for axes, (test, models) in zip(panels, results.items(), strict=True):
        names = list(next(iter(models.values())))
        for number, name in enumerate(names):
            places = [n + (number + 0.5) * 0.8 / len(names) - 0.4 for n in range(len(models))]
            lengths = [speeds[name] / max(speeds.values()) for speeds in models.values()]
            colour = ("#1f6feb", "#8c959f", "#c9d1d9")[min(number, 2)]
            bars = axes.barh(places, lengths, 0.75 / len(names), color=colour, label=name)
            texts = [f"{each[name]:.{int(each[name] < 100)}f}" for each in models.values()]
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
    parser.add_argument("--peer", action="append", required=True)
    parser.add_argument("--rounds", type=int, default=3)
    given, peers, results = parser.parse_args(), [], defaultdict(dict)
    for name, _, command in (each.partition("=") for each in given.peer):
        path, *arguments = shlex.split(command)
        peers.append((name, Peer(path, arguments)))
    for path in map(Path, given.models):
        with (
            closing(load_model(path, {"ctx_size": 544, "spec_type": "none"})) as model,
            closing(roofline_of(model)) as limits,
        ):
            for test in (Test(512, 0, 0), Test(0, 128, 0)):
                speeds, share = compare(model, limits, test, peers, given.rounds)
                results[test.name][path.stem], (ours, *theirs) = speeds, speeds.values()
                cells = " ".join(f"{name} {speed:.1f}" for name, speed in speeds.items())
                ratio = f"{ours / max(theirs):.2f}x, {share:.0%} of the limit"
                print(f"{path.stem} {test.name}: {cells}; {ratio}", flush=True)
    draw(results, given.chart)


if __name__ == "__main__":
    main()
