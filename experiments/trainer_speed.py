"""What the trainer spends around the simulator, what a second worker gains, and small calls."""

import tempfile
from collections.abc import Callable
from functools import partial

import common
import gymnasium as gym
import numpy as np

import baselines_fit as bf
from baselines_fit.algorithms.ppo import PPOSettings

ITERATIONS = 30


def bare_seconds(task: str, steps: int) -> float:
    """Return the time of the environment's own steps and resets, with actions made beforehand."""
    env = gym.make(task)
    env.reset(seed=0)
    actions = [env.action_space.sample() for _ in range(steps)]

    def run() -> None:
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()

    return common.seconds(run) / steps


def seconds_per_step(task: str, key: str, workers: int = 1, batch: int | None = None) -> float:
    log = bf.train(
        task, algo="ppo", iterations=ITERATIONS, steps=batch, workers=workers, seed=0
    ).log
    # The first iterations load the compiled code, and the critic's memory is not yet full.
    steps = log[-1]["TotalSteps"] - log[9]["TotalSteps"]
    return sum(row[key] for row in log[10:]) / steps


def slower_of_two(task: str) -> float:
    """Two unrelated runs at once show what the machine allows: workers go at the slower's pace."""
    return max(bf.run_workers(lambda _: seconds_per_step(task, "IterationTime"), 2))


def whole_run(task: str, with_files: bool) -> float:
    with tempfile.TemporaryDirectory() as folder:
        out = folder if with_files else None
        return common.seconds(lambda: bf.train(task, out, algo="ppo", iterations=ITERATIONS))


def q_critic_seconds(chunk: int) -> Callable[[], float]:
    """Return what times 1,024 more steps of HalfCheetah's sizes, in calls of so many."""
    critic = bf.QCritic(17, gym.spaces.Box(-1, 1, (6,)), autoreset_mode="Disabled", seed=0)
    rng = np.random.default_rng(0)

    def feed(steps: int, size: int) -> float:
        states, actions = rng.normal(size=(steps + 1, 17)), rng.uniform(-1, 1, (steps, 6))
        is_last = np.arange(steps) == steps - 1
        columns = states[:-1], actions, actions[:, 0], states[1:], is_last & False, is_last
        calls = [[each[at : at + size] for each in columns] for at in range(0, steps, size)]

        def policy(rows: np.ndarray) -> np.ndarray:
            return np.zeros((len(rows), 6))

        return common.seconds(lambda: [critic.update(*call, policy=policy) for call in calls])

    feed(20_000, 1000)  # The first steps are replayed more.
    return partial(feed, 1024, chunk)


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    rounds = parser.parse_args().rounds
    print(common.cpu_name())

    task = "Pendulum-v1"
    times = common.race(
        {
            "bare": partial(bare_seconds, task, 20_000),
            "sampler": partial(seconds_per_step, task, "SampleTime"),
        },
        rounds,
    )
    print(
        f"A step of {task} takes {1e6 * times['bare']:.1f} µs bare, and "
        f"{times['sampler'] / times['bare']:.2f} times that in the sampler."
    )

    task = "HalfCheetah-v5"
    iterating = partial(seconds_per_step, task, "IterationTime")
    contestants = {
        "one": partial(iterating, 1),
        "two": partial(iterating, 2),
        "unrelated": partial(slower_of_two, task),
        "doubled": partial(iterating, 2, 2 * PPOSettings().steps),
    }
    times = common.race(contestants, rounds)
    print(
        f"On {task}, one worker takes {1 / times['one']:,.0f} steps a second, and two take "
        f"{times['one'] / times['two']:.2f} times as many; with twice the batch, "
        f"{times['one'] / times['doubled']:.2f} times. Two unrelated runs would allow "
        f"{2 * times['one'] / times['unrelated']:.2f}."
    )
    running = partial(whole_run, task)
    times = common.race({"none": partial(running, False), "files": partial(running, True)}, rounds)
    print(f"A log and checkpoints add {times['files'] / times['none'] - 1:.0%} to such a run.")

    times = common.race({"single": q_critic_seconds(1), "chunks": q_critic_seconds(128)}, rounds)
    print(
        f"A QCritic takes {1e6 * times['chunks'] / 1024:.0f} µs for a step in calls of 128, and "
        f"{times['single'] / times['chunks']:.2f} times that in calls of one."
    )


if __name__ == "__main__":
    main()
