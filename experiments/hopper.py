"""500,000 steps of Hopper-v5 on one core: our TRPO beside sb3-contrib's, both at their defaults."""

import common

common.use_one_core()

import time
from functools import partial

import numpy as np

STEPS, LAST_STEPS = 500_000, 20_000


def ours(seed: int) -> list[float]:
    import baselines_fit as bf

    start = time.perf_counter()
    log = bf.train("Hopper-v5", iterations=STEPS // 4000, seed=seed).log
    seconds, last = time.perf_counter() - start, log[-LAST_STEPS // 4000 :]
    last = [row for row in last if row["NumTrajs"]]
    return [
        seconds,
        np.average([r["AverageReturn"] for r in last], weights=[r["NumTrajs"] for r in last]),
    ]


def peer(seed: int) -> list[float]:
    import torch
    from sb3_contrib import TRPO

    torch.set_num_threads(1)
    start = time.perf_counter()
    monitor = TRPO("MlpPolicy", "Hopper-v5", seed=seed).learn(STEPS).get_env().envs[0]
    seconds, ends = time.perf_counter() - start, np.cumsum(monitor.get_episode_lengths())
    return [seconds, np.mean(np.array(monitor.get_episode_rewards())[ends > STEPS - LAST_STEPS])]


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    options, rows = parser.parse_args(), []
    for name, run in (("sb3-contrib", peer), ("baselines-fit", ours)):
        seeds = range(options.seeds)
        results = [
            common.remembered(options.out, f"hopper-{name}-{s}", partial(run, s)) for s in seeds
        ]
        seconds, returns = zip(*results, strict=True)
        each = ", ".join(f"{value:.0f}" for value in returns)
        rows.append((name, common.with_error(seconds), common.with_error(returns), each))
    print(
        f"{common.cpu_name()}; returns of the episodes that end in the last {LAST_STEPS:,} steps\n"
    )
    common.print_table(("TRPO", "Seconds", "Final return", "By seed"), rows)


if __name__ == "__main__":
    main()
