"""Our SAC at its defaults: the greedy return at the end of a run, on tasks of your choice."""

import common

common.use_one_core()

from functools import partial
from statistics import fmean

import curves

TASKS = ["HalfCheetah-v5", "Hopper-v5", "Walker2d-v5", "Ant-v5"]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    rows = []
    for task in options.tasks:
        runs = [
            common.remembered(
                options.out,
                f"sac-{task}-{options.steps}-{seed}",
                partial(curves.sac_curve, task, options.steps, seed),
            )
            for seed in range(options.first_seed, options.first_seed + options.seeds)
        ]
        returns = [fmean(run["greedy"]) for run in runs]
        each = ", ".join(f"{value:.4g}" for value in returns)
        seconds = fmean(run["seconds"][-1] for run in runs)
        rows.append(
            (task, f"{options.steps:,}", common.with_error(returns, 1), each, f"{seconds:.0f}")
        )
    print(f"{common.cpu_name()}; ± the standard error\n")
    common.print_table(("Task", "Steps", "Greedy return", "By seed", "Seconds"), rows)


if __name__ == "__main__":
    main()
