"""DeepMind Control's mean return against seconds, beside the published figures.

It takes sides as `benchmark.py` does, and shares that script's finished runs.
"""

from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import fmean

import common
import curves
import numpy as np
from benchmark import Run, Side, launch, side_of, variance_shares
from matplotlib.figure import Figure
from tasks import SUITES

WINDOWS = 16
# These are means over the same 14 tasks after the same steps, from the papers' own result files.
PUBLISHED = {"SAC": 314, "TD-MPC2": 535, "SimbaV2": 572, "SimbaV2, four times the updates": 692}


def training_curve(runs: list[Run]) -> tuple[list[float], list[float]]:
    """Return the mean seconds at the end of each window of steps, and the mean return within it."""
    own = [run.result("curve") for run in runs]
    edges = np.linspace(0, runs[0].task.steps, WINDOWS + 1)
    seconds = [fmean(np.interp(end, c["steps"], c["seconds"]) for c in own) for end in edges[1:]]
    return seconds, [
        fmean(curves.mean_return(c, *window) for c in own) for window in pairwise(edges)
    ]


def name_of(side: Side) -> str:
    settings = ", ".join(f"{name}={value}" for name, value in side.settings.items())
    return f"Our SAC, {settings or 'defaults'}"


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("sides", nargs="+")
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + 3)

    figure = Figure((8, 4.2), layout="constrained")
    axes = figure.subplots()
    for side in (side_of(label, options.out) for label in options.sides):
        runs = [Run(side, "control", task, seed) for task in SUITES["control"] for seed in seeds]
        with ThreadPoolExecutor(len(common.ALL_CORES)) as pool:
            list(pool.map(launch, runs))
        seconds, returns = training_curve(runs)
        (line,) = axes.plot(seconds, returns, label=name_of(side))
        greedy = np.reshape([run.result("greedy") for run in runs], (-1, len(seeds)))
        error = np.sqrt(variance_shares(greedy.tolist()).sum())
        axes.errorbar(seconds[-1], greedy.mean(), error, fmt="o", color=line.get_color(), capsize=3)

    for name, value in PUBLISHED.items():
        axes.axhline(value, color="grey", linestyle=":", linewidth=1)
        place = {"xycoords": axes.get_yaxis_transform(), "va": "bottom"}
        axes.annotate(f" {name}: {value}", (0, value), color="dimgrey", **place)
    axes.set(xlim=0, ylim=(0, 780), xlabel="Seconds on one core", ylabel="Mean return")
    axes.set_title("14 tasks of DeepMind Control, 100,000 steps of the simulator")
    axes.legend(title="Lines: in training. Dots: the last policy, greedy", loc="lower right")
    common.save_figure(figure, options.out, "suite")


if __name__ == "__main__":
    main()
