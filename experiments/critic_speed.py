"""The time of a Critic's update, beside ten epochs of a PyTorch critic; and its memory."""

import common

common.use_one_core()

import resource
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import peers

import baselines_fit as bf

# Each is the steps, the environments, the inputs, and the rows in PyTorch's minibatch.
SHAPES = [(256, 8, 17, 64), (24, 4096, 48, 24_576)]


def batches(steps: int, envs: int, width: int, remembered: bool) -> Iterator[dict[str, Any]]:
    """The process is x' = 0.9 x + 0.436 noise, and the reward is 1 + the first x."""
    rng = np.random.default_rng(0)
    states = rng.standard_normal((steps + 1, envs, width), np.float32)
    going_on = np.zeros((steps, envs), bool)
    memory = {
        "actions": np.zeros((steps, envs, 6), np.float32),
        "log_prob": lambda observations, actions: np.zeros(len(actions)),
    }
    while True:
        states[0] = states[-1]
        for step in range(steps):
            noise = rng.standard_normal((envs, width), np.float32)
            states[step + 1] = 0.9 * states[step] + 0.436 * noise
        yield {
            "observations": states[:-1],
            "rewards": 1 + states[:-1, :, 0],
            "next_observations": states[1:],
            "terminated": going_on,
            "truncated": going_on,
            **(memory if remembered else {}),
        }


def timed_update(critic: bf.Critic, source: Iterator[dict[str, Any]]) -> float:
    return common.seconds(partial(critic.update, **next(source)))


def error(critic: bf.Critic, width: int) -> float:
    """The root mean square distance from the true values."""
    x = np.random.default_rng(1).normal(size=(1000, width))
    return float(np.sqrt(np.mean(np.square(critic.values(x) - 100 - x[:, 0] / 0.109))))


def compare(steps: int, envs: int, width: int, minibatch: int) -> list[tuple[str, ...]]:
    critics = {"Critic": bf.Critic(width, seed=0), "With memory": bf.Critic(width, seed=0)}
    contestants = {
        name: partial(timed_update, critic, batches(steps, envs, width, name == "With memory"))
        for name, critic in critics.items()
    }
    network = peers.torch_mlp((width, 64, 64, 1), "tanh")
    xs = np.random.default_rng(0).standard_normal((steps * envs, width), np.float32)
    epochs = partial(
        peers.torch_epochs, network, peers.torch_adam(network, 3e-4), xs, xs[:, :1], 10, minibatch
    )
    times = common.race({**contestants, "PyTorch": partial(common.seconds, epochs)}, 19)
    return [
        (
            f"{steps} × {envs:,} × {width}",
            name,
            f"{1000 * times[name]:.0f} ms",
            f"{times[name] / times['PyTorch']:.2f}",
            f"{error(critic, width):.1f}",
        )
        for name, critic in critics.items()
    ]


def growth() -> str:
    critic = bf.Critic(17, seed=0)
    source = batches(256, 8, 17, remembered=True)
    peaks = []
    for _ in range(500):
        critic.update(**next(source))
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
    return f"The process peaks at {peaks[19]:.0f} MB by update 20, and {peaks[-1]:.0f} MB by 500.\n"


def main() -> None:
    common.parser(__doc__).parse_args()
    print(common.cpu_name())
    print(growth())
    header = ("Steps × envs × inputs", "Baseline", "Update", "Of PyTorch's time", "Error")
    common.print_table(header, [row for shape in SHAPES for row in compare(*shape)])


if __name__ == "__main__":
    main()
