"""Return against steps and against seconds, beside other libraries, on one core."""

import common

common.use_one_core()

from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import curves
import numpy as np
import peer_curves
from matplotlib.figure import Figure

TASKS = ("HalfCheetah-v5", "Hopper-v5")
WINDOWS = 25  # A curve is averaged over this part of its steps before it is compared or drawn.
START_UP_STEPS = 1000  # A peer's time for a step leaves these out, in which it may compile.


class Contestant(NamedTuple):
    name: str
    run: Callable[[str, int, int], curves.Curve]
    steps: int
    seeds: int

    @property
    def is_ours(self) -> bool:
        return self.name.startswith("Our")


OUR_PPO = Contestant("Our PPO", curves.ppo_curve, 500_000, 3)
CONTESTANTS = {
    "sac": {
        "sac": Contestant("Our SAC", curves.sac_curve, 100_000, 3),
        "sb3-sac": Contestant("Stable-Baselines3's SAC", peer_curves.sb3_sac, 3000, 2),
        "sbx-sac": Contestant("SBX's SAC", peer_curves.sbx_sac, 3000, 2),
        "rltools-sac": Contestant("RLtools' SAC", peer_curves.rltools_sac, 100_000, 3),
        "ppo": OUR_PPO,
    },
    "ppo": {
        "ppo": OUR_PPO,
        "sb3-ppo": Contestant("Stable-Baselines3, defaults", peer_curves.sb3_ppo, 500_000, 2),
        "zoo-ppo": Contestant(
            "Stable-Baselines3, RL Zoo", partial(peer_curves.sb3_ppo, zoo=True), 500_000, 2
        ),
    },
}


def results_of(
    contestants: dict[str, Contestant], task: str, first_seed: int, folder: Path
) -> dict[Contestant, list[curves.Curve]]:
    """The contestants take turns, since the machine's speed drifts."""
    results: dict[Contestant, list[curves.Curve]] = {each: [] for each in contestants.values()}
    for number in range(max(each.seeds for each in results)):
        for key, each in contestants.items():
            if number < each.seeds:
                seed = first_seed + number
                run = partial(each.run, task, each.steps, seed)
                name = f"{key}-{task}-{each.steps}-{seed}"
                results[each].append(common.remembered(folder, name, run))
    return results


def smoothed(runs: list[curves.Curve], total_steps: int) -> curves.Curve:
    """Return the mean of the runs, each of whose points averages the window that ends there."""
    window = max(total_steps // WINDOWS, 1000)  # It is no shorter than an episode.
    ends = np.arange(window // 2, total_steps + 1, window // 10).tolist()
    return {
        "steps": ends,
        "seconds": [fmean(np.interp(end, c["steps"], c["seconds"]) for c in runs) for end in ends],
        "returns": [fmean(curves.mean_return(c, end - window, end) for c in runs) for end in ends],
    }


def step_time(curve: curves.Curve, skipped_steps: int) -> float:
    skipped_seconds = np.interp(skipped_steps, [0, *curve["steps"]], [0, *curve["seconds"]])
    return (curve["seconds"][-1] - skipped_seconds) / (curve["steps"][-1] - skipped_steps)


def first_reaching(curve: curves.Curve, goal: float) -> str:
    for steps, seconds, value in zip(*curve.values(), strict=True):
        if value >= goal:
            return f"{seconds:.0f} s, {steps:,} steps"
    return "never"


def cells_of(each: Contestant, runs: list[curves.Curve], goal: float) -> list[str]:
    mean = smoothed(runs, each.steps)
    finals = [smoothed([run], each.steps)["returns"][-1] for run in runs]
    times = [1000 * step_time(run, 0 if each.is_ours else START_UP_STEPS) for run in runs]
    return [
        each.name,
        f"{each.steps:,}",
        common.with_error(finals),
        f"{mean['seconds'][-1]:.0f}",
        common.with_error(times, 2),
        first_reaching(mean, goal),
    ]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--algo", choices=CONTESTANTS, default="sac")
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--without", nargs="+", default=[], help="such as rltools-sac")
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    chosen = CONTESTANTS[options.algo]
    contestants = {key: each for key, each in chosen.items() if key not in options.without}
    for curve in (curves.ppo_curve, curves.sac_curve):
        curve("Pendulum-v1", 2000, 0)  # This compiles, if the machine has not done so yet.

    figure = Figure((10, 6.4), layout="constrained")
    columns = figure.subplots(2, len(options.tasks), squeeze=False).T
    rows = []
    for task, panels in zip(options.tasks, columns, strict=True):
        results = results_of(contestants, task, options.first_seed, options.out)
        means = {each: smoothed(runs, each.steps) for each, runs in results.items()}
        goal = max(mean["returns"][-1] for each, mean in means.items() if not each.is_ours)
        for each, mean in means.items():
            rows.append([task, *cells_of(each, results[each], goal)])
            panels[0].plot(mean["seconds"], mean["returns"], label=each.name)
            panels[1].plot(mean["steps"], mean["returns"], label=each.name)
        panels[0].set(title=task, xlabel="Seconds on one core", ylabel="Return")
        panels[1].set(xlabel="Steps", ylabel="Return")
        for panel in panels:
            panel.grid(alpha=0.3)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)

    print(f"{common.cpu_name()}; ± the standard error\n")
    header = ["Task", "Trainer", "Steps", "Final return", "Seconds", "ms a step"]
    common.print_table([*header, "To the best peer's final return"], rows)
    common.save_figure(figure, options.out, f"time_to_return_{options.algo}")


if __name__ == "__main__":
    main()
