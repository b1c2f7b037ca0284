"""What starting from a trained policy keeps, and what a vector of processes gains."""

import common

common.use_one_core()

import os
import time
from contextlib import closing
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory
from timeit import timeit

import gymnasium as gym

import baselines_fit as bf

# The task, the algorithm, the steps of the first run and of the second, and what changes.
STARTS = [
    ("Pendulum-v1", "ppo", 100_000, 10_000, {"g": 12}),
    ("Pendulum-v1", "sac", 10_000, 10_000, {"g": 12}),
    ("Hopper-v5", "ppo", 200_000, 30_000, {}),
    ("Hopper-v5", "sac", 50_000, 20_000, {}),
]
FALL = 0.15  # A run fell if it ends below its start by this share.


class Slow(gym.Wrapper):
    """Computes for so many seconds in each step."""

    def __init__(self, seconds):
        super().__init__(gym.make("Pendulum-v1"))
        self.seconds = seconds

    def step(self, action):
        end = time.process_time() + self.seconds
        while time.process_time() < end:
            pass
        return self.env.step(action)


def start(task, algo, first_steps, steps, env_kwargs, seed):
    """Return a trained policy's return, those of second runs from it, and a new policy's.

    A second run gives its worst return and its last. It starts from the first one's directory,
    and if that may give it steps, another starts from the policy alone.
    """

    def score(policy):
        returns, _ = bf.evaluate(policy, task, episodes=5, seed=0, env_kwargs=env_kwargs)
        return float(returns.mean())

    def worst_and_last(start):
        scores = []
        bf.train(task, start_from=start, callback=lambda _, p: scores.append(score(p)), **second)
        return min(scores), scores[-1]

    second = {"algo": algo, "total_steps": steps, "seed": seed + 100, "env_kwargs": env_kwargs}
    with TemporaryDirectory() as run:
        trained = bf.train(task, run, algo=algo, total_steps=first_steps, seed=seed).policy
        sources = {"run": run} | ({"policy": trained} if algo == "sac" and not env_kwargs else {})
        seconds = {name: worst_and_last(source) for name, source in sources.items()}
    before, new = score(trained), score(bf.train(task, **second).policy)
    return {name: (before, *returns, new) for name, returns in seconds.items()}


def starts(seeds):
    rows = []
    for case in STARTS:
        results = [start(*case, seed) for seed in seeds]
        for source in results[0]:
            before, worst, after, new = zip(*(each[source] for each in results), strict=True)
            fallen = sum(a < b - FALL * abs(b) for a, b in zip(after, before, strict=True))
            figures = map(common.with_error, (before, worst, after, new))
            rows.append([*case, source, *figures, f"{fallen} of {len(seeds)}"])
    header = ["Task", "Algorithm", "First run", "Second run", "Change", "From the"]
    common.print_table([*header, "Before", "Worst", "After", "A new policy", "Fell"], rows)


def trainers_time(env, seed):
    log = bf.train(env, envs=2, iterations=2, seed=seed).log
    return log[-1]["IterationTime"]


def gymnasiums_time(kind, make):
    """The vector's steps alone, without a policy."""
    with closing(kind([make] * 2)) as envs:
        envs.reset(seed=0)
        actions = envs.action_space.sample()
        return timeit(lambda: envs.step(actions), number=200)


def vectors(seeds):
    os.sched_setaffinity(0, common.ALL_CORES)
    serial, parallel = gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv
    rows = []
    for milliseconds in (2, 5, 10):
        make = partial(Slow, milliseconds / 1000)
        vector = partial(parallel, [make] * 2)
        ours = [trainers_time(make, seed) / trainers_time(vector, seed) for seed in seeds]
        bare = [gymnasiums_time(serial, make) / gymnasiums_time(parallel, make) for _ in seeds]
        rows.append([milliseconds, ", ".join(f"{x:.2f}" for x in ours), f"{median(bare):.2f}"])
    common.print_table(["A step, ms", "Async against the plain loop", "Gymnasium alone"], rows)


def main():
    parts = {part.__name__: part for part in (starts, vectors)}
    parser = common.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    print(f"{common.cpu_name()}; ± the standard error\n")
    for name in options.only:
        parts[name](range(options.first_seed, options.first_seed + options.seeds))


if __name__ == "__main__":
    main()
