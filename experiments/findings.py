"""What `show` finds in real runs: healthy ones, and ones that were broken on purpose."""

import common

common.use_one_core()

import itertools
import json
import subprocess
import sys
import warnings

import gymnasium as gym
import numpy as np

import baselines_fit as bf

TAXI = next(name for name in gym.registry if name.startswith("Taxi-"))
SAC = {"algo": "sac"}


class Spoiled(gym.Wrapper):
    """Multiplies the observation (0) or the reward (1) by a factor, at some of the run's steps."""

    def __init__(self, env, part, factor, steps, counter):
        super().__init__(env)
        self.part, self.factor, self.steps, self.counter = part, factor, steps, counter

    def step(self, action):
        result = list(self.env.step(action))
        if next(self.counter) in self.steps:
            result[self.part] = result[self.part] * self.factor
        return tuple(result)


class Deaf(gym.ActionWrapper):
    """Takes a random action, whatever the policy chose."""

    def action(self, action):
        return self.env.action_space.sample()


def negated(env):
    """The policy gets the opposite of the reward that is logged."""
    return gym.wrappers.TransformReward(gym.wrappers.RecordEpisodeStatistics(env), lambda r: -r)


def spoiled(part, factor, steps):
    counter = itertools.count()  # All environments share it.
    return {"wrappers": [lambda env: Spoiled(env, part, factor, steps, counter)]}


# Each has the task, its steps, and the settings.
HEALTHY = [
    ("CartPole-v1", 60_000, {}),
    ("CartPole-v1", 60_000, {"evaluate_every": 5000}),
    ("Acrobot-v1", 80_000, {}),
    ("MountainCar-v0", 200_000, {}),
    ("FrozenLake-v1", 100_000, {}),
    ("Blackjack-v1", 60_000, {}),
    (TAXI, 250_000, {}),
    ("LunarLander-v3", 200_000, {}),
    ("Pendulum-v1", 60_000, {}),
    ("InvertedPendulum-v5", 60_000, {}),
    ("InvertedDoublePendulum-v5", 100_000, {}),
    ("Reacher-v5", 100_000, {}),
    ("Pusher-v5", 100_000, {}),
    ("Swimmer-v5", 100_000, {}),
    ("Hopper-v5", 100_000, {}),
    ("Walker2d-v5", 100_000, {}),
    ("HalfCheetah-v5", 100_000, {}),
    ("Humanoid-v5", 60_000, {}),
    ("Pendulum-v1", 15_000, SAC),
    ("MountainCarContinuous-v0", 40_000, SAC),
    ("LunarLanderContinuous-v3", 40_000, SAC),
    ("InvertedPendulum-v5", 20_000, SAC),
    ("Reacher-v5", 20_000, SAC),
    ("Hopper-v5", 30_000, SAC),
    ("HalfCheetah-v5", 30_000, {**SAC, "evaluate_every": 5000}),
]
# Each has what is wrong, and then the same.
BROKEN = [
    ("no masks", TAXI, 200_000, {"masks": False}),
    ("a sparse reward", "MountainCarContinuous-v0", 100_000, {}),
    ("a sparse reward", "MountainCar-v0", 60_000, {"algo": "trpo", "baseline": "linear"}),
    ("a rate of 1e-9", "CartPole-v1", 40_000, {"learning_rate": 1e-9}),
    ("a rate of 1e-9", "HalfCheetah-v5", 60_000, {"learning_rate": 1e-9}),
    ("a rate of 1e-9", "Pendulum-v1", 12_000, {**SAC, "learning_rate": 1e-9}),
    ("a rate of 1", "Pendulum-v1", 60_000, {"learning_rate": 1.0}),
    ("a rate of 1", "Hopper-v5", 12_000, {**SAC, "learning_rate": 1.0}),
    ("a discount of 0", "Acrobot-v1", 60_000, {"discount": 0.0}),
    ("actions ignored", "LunarLander-v3", 60_000, {"wrappers": [Deaf]}),
    ("actions ignored", "Reacher-v5", 12_000, {**SAC, "wrappers": [Deaf]}),
    ("rewards negated", "Hopper-v5", 30_000, {"wrappers": [negated]}),
    ("rewards negated", "Pendulum-v1", 12_000, {**SAC, "wrappers": [negated]}),
    ("rewards negated halfway", "CartPole-v1", 60_000, spoiled(1, -1, range(32_000, 10**9))),
    ("a NaN observed", "Pendulum-v1", 60_000, spoiled(0, np.nan, [6000])),
    ("a NaN paid", "Pendulum-v1", 12_000, {**SAC, **spoiled(1, np.nan, [6000])}),
    ("one reward × 1e6", "Pendulum-v1", 60_000, spoiled(1, 1e6, [6000])),
    ("one reward × 1e6", "Pendulum-v1", 12_000, {**SAC, **spoiled(1, 1e6, [6000])}),
    ("inputs × 1,000 halfway", "Pendulum-v1", 60_000, spoiled(0, 1e3, range(32_000, 10**9))),
]


def report_on(folder, task, steps, settings, seed):
    """Train the run unless it is there, and return what `show` says of it."""
    if not (folder / "policy.npz").exists():
        with warnings.catch_warnings(action="ignore"):
            bf.train(task, folder, total_steps=steps, seed=seed, resume=True, **settings)
    command = [sys.executable, "-m", "baselines_fit", "show", str(folder), "--json"]
    (run,) = json.loads(subprocess.check_output(command))["runs"]
    learning = run["learning"]
    kinds = ", ".join(dict.fromkeys(finding["kind"] for finding in run["findings"]))
    returns = ("" if learning[end] is None else f"{learning[end]:.4g}" for end in ("first", "last"))
    return [task, settings.get("algo", "ppo"), *returns, learning["verdict"], kinds]


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    out = options.out / f"findings-{options.seed}"
    header = ["Task", "Algorithm", "First", "Last", "Verdict", "Findings"]
    rows = [
        [fault, *report_on(out / f"broken-{number}", *case, options.seed)]
        for number, (fault, *case) in enumerate(BROKEN)
    ]
    common.print_table(["Fault", *header], rows)
    rows = [
        report_on(out / f"healthy-{number}", *case, options.seed)
        for number, case in enumerate(HEALTHY)
    ]
    common.print_table(header, rows)
    print(f"{sum(bool(row[-1]) for row in rows)} of {len(rows)} healthy runs have a finding.")


if __name__ == "__main__":
    main()
