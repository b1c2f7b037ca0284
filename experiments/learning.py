"""TRPO with each baseline, 4,000 steps an iteration: returns, explained variance and time."""

import common

common.use_one_core()

from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

import baselines_fit as bf

ITERATIONS = {"CartPole-v1": 30, "Pendulum-v1": 40, "InvertedPendulum-v5": 40, "Hopper-v5": 25}
GOALS = {"CartPole-v1": 450, "InvertedPendulum-v5": 900}
BASELINES = ("zero", "linear", "mlp", "value", "critic")
KEYS = ("AverageReturn", "ExplainedVariance", "vf_FitTime", "IterationTime")


def curves(env: str, baseline: str, seed: int) -> list[list[float]]:
    log = bf.train(env, iterations=ITERATIONS[env], baseline=baseline, seed=seed).log
    return [[row[key] for row in log] for key in KEYS]


def draw(axes: Any, values: np.ndarray, label: str) -> None:
    """The mean over seeds, with its 95% interval."""
    mean, steps = np.nanmean(values, axis=0), np.arange(values.shape[1])
    reach = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values, nan_policy="omit")
    axes.plot(steps, mean, label=label)
    axes.fill_between(steps, mean - reach, mean + reach, alpha=0.15)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    options, rows = parser.parse_args(), []
    figure = Figure((14, 6), layout="constrained")
    panels = figure.subplots(2, len(ITERATIONS))
    for env, (top, bottom) in zip(ITERATIONS, panels.T, strict=True):
        for baseline in BASELINES:
            runs = [
                common.remembered(
                    options.out,
                    f"learning-{env}-{baseline}-{seed}",
                    partial(curves, env, baseline, seed),
                )
                for seed in range(options.seeds)
            ]
            returns, explained, fitting, total = np.array(runs).transpose(1, 0, 2)
            draw(top, returns, baseline)
            draw(bottom, explained.clip(-1), baseline)
            reached = (
                f"{(np.nanmax(returns, axis=1) >= GOALS[env]).sum()} of {len(runs)}"
                if env in GOALS
                else ""
            )
            means = (
                common.with_error(np.nanmean(part, axis=1)) for part in (returns, returns[:, -5:])
            )
            share = np.median(fitting / total)
            rows.append(
                (
                    env,
                    baseline,
                    *means,
                    reached,
                    f"{np.nanmedian(explained[:, 1:]):.2f}",
                    f"{share:.0%}",
                )
            )
        top.set(title=env, ylabel="Average return")
        bottom.set(xlabel="Iteration", ylabel="Explained variance", ylim=(-1, 1))
    panels[0, 0].legend()
    print(f"{common.cpu_name()}; {options.seeds} seeds, ± the standard error\n")
    header = (
        "Task",
        "Baseline",
        "Mean return",
        "Last 5 iterations",
        "Reached the goal",
        "Explained variance",
        "Time fitting",
    )
    common.print_table(header, rows)
    common.save_figure(figure, options.out, "learning")


if __name__ == "__main__":
    main()
