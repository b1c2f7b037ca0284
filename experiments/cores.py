"""How much of the cores' matrix rate SAC and a large batch reach, and what a second core gains."""

import common  # isort: skip

import os
from functools import partial
from statistics import median

import numpy as np
from common import training_flop
from threadpoolctl import threadpool_limits

import baselines_fit as bf

ONE, TWO = common.ALL_CORES[-1:], common.ALL_CORES[-2:]
STEADY_STEPS = 20_000  # Before these, SAC replays more.


def seconds_per_flop() -> float:
    with threadpool_limits(1):
        return median(common.seconds_per_flop() for _ in range(3))


def sac_flop_per_step(observed: int, actions: int) -> int:
    """Count the products that a step's 32 rows need, and none of those that only measure."""
    critic, actor = (observed + actions, 128, 128, 1), (observed, 128, 128, 2 * actions)
    critic_pass, actor_pass = (2 * np.dot(sizes[:-1], sizes[1:]) for sizes in (critic, actor))
    targets = actor_pass + 2 * critic_pass
    through_critics = 2 * (2 * critic_pass - 2 * observed * 128)
    return 32 * (targets + 2 * training_flop(critic) + training_flop(actor) + through_critics)


def sac() -> None:
    """The iterations of one run take turns on one core and on two."""
    rows: dict[int, list] = {1: [], 2: []}

    def change_cores(row, policy):
        cores = len(os.sched_getaffinity(0))
        if row["TotalSteps"] > STEADY_STEPS:
            rows[cores].append({**row, "flop": seconds_per_flop()})
        os.sched_setaffinity(0, ONE if cores > 1 else TWO)

    os.sched_setaffinity(0, TWO)
    bf.train("HalfCheetah-v5", algo="sac", total_steps=80_000, seed=0, callback=change_cores)
    one, two = (median(row["IterationTime"] for row in rows[cores]) for cores in (1, 2))
    update = median(row["qf_FitTime"] + row["policy_FitTime"] for row in rows[1])
    share = 1000 * sac_flop_per_step(17, 6) * median(row["flop"] for row in rows[1]) / update
    print(
        f"A step of SAC takes {one:.3f} ms on one core, of which its update is {update:.3f} ms, "
        f"at {share:.0%} of the matrix rate. Two cores are {one / two:.2f} times as fast."
    )
    parts = [
        [key, *(f"{1000 * median(row[key] for row in rows[cores]):.0f}" for cores in (1, 2))]
        for key in ("SampleTime", "qf_FitTime", "policy_FitTime")
    ]
    common.print_table(("µs in a step", "One core", "Two cores"), parts)


def large_batch() -> None:
    steps, envs, sizes = 24, 4096, (235, 512, 256, 128, 1)
    states = np.random.default_rng(0).standard_normal((steps + 1, envs, sizes[0]), np.float32)
    going_on = np.zeros((steps, envs), bool)
    critic = bf.Critic(sizes[0], hidden_sizes=sizes[1:-1], seed=0)
    update = partial(critic.update, states[:-1], states[:-1, :, 0], states[1:], going_on, going_on)

    def on(cores: list[int]) -> float:
        os.sched_setaffinity(0, cores)
        return common.seconds(update)

    turns = {
        "one": partial(on, ONE),
        "all": partial(on, common.ALL_CORES),
        "flop": seconds_per_flop,
    }
    times = common.race(turns, 3)
    # Four sweeps each predict and train on every row, and the advantages and the loss predict too.
    flop = steps * envs * (4 * training_flop(sizes) + 6 * 2 * np.dot(sizes[:-1], sizes[1:]))
    share = flop * times["flop"] / times["all"] / len(common.ALL_CORES)
    print(
        f"An update on 24 × 4,096 steps takes {times['one']:.1f} s on one core, and "
        f"{times['all']:.1f} s on all, at {share:.0%} of their matrix rate."
    )


def main() -> None:
    parts = {part.__name__: part for part in (sac, large_batch)}
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options = parser.parse_args()
    print(common.cpu_name())
    for name in options.only:
        parts[name]()


if __name__ == "__main__":
    main()
