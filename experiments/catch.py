"""Learning from pixels: PPO plays Catch with its convolutions, and with the image flattened."""

import common

common.use_one_core()

from functools import partial
from typing import Any

import curves
import gymnasium as gym
import numpy as np

SIDE = 24
STEPS = 40_000


class Catch(gym.Env):
    """A ball falls in 11 steps, and drifts sideways. Catching it pays 1, and missing it -1."""

    observation_space = gym.spaces.Box(0, 255, (SIDE, SIDE, 1), np.uint8)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.row = 0
        self.ball = int(self.np_random.integers(SIDE - 1))
        self.paddle = SIDE // 2 - 2
        return self.picture(), {}

    def step(self, action: int) -> Any:
        self.row += 2
        self.ball = min(max(self.ball + int(self.np_random.integers(-1, 2)), 0), SIDE - 2)
        self.paddle = min(max(self.paddle + 2 * (action - 1), 0), SIDE - 4)
        if self.row < SIDE - 2:
            return self.picture(), 0.0, False, False, {}
        caught = self.paddle - 2 < self.ball < self.paddle + 4
        return self.picture(), 1.0 if caught else -1.0, True, False, {}

    def picture(self) -> np.ndarray:
        image = np.zeros((SIDE, SIDE, 1), np.uint8)
        image[self.row : self.row + 2, self.ball : self.ball + 2] = 255
        image[-1, self.paddle : self.paddle + 4] = 128
        return image


def flattened() -> gym.Env:
    return gym.wrappers.FlattenObservation(Catch())


def main() -> None:
    parser = common.parser(__doc__)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    contestants = {
        "Convolutions": partial(curves.ppo_curve, Catch, STEPS),
        "Convolutions, no baseline": partial(curves.ppo_curve, Catch, STEPS, baseline="zero"),
        "Flattened": partial(curves.ppo_curve, flattened, STEPS),
    }
    rows = []
    for name, train in contestants.items():
        runs = [train(seed) for seed in range(options.seeds)]
        means = common.with_error([curves.mean_return(run) for run in runs], 2)
        ends = common.with_error([curves.last_fifth(run, STEPS) for run in runs], 2)
        rows.append((name, means, ends, f"{min(run['seconds'][-1] for run in runs):.0f}"))
    print(f"{common.cpu_name()}; {STEPS:,} steps, {options.seeds} seeds, ± the standard error\n")
    common.print_table(("Networks", "Mean return", "Last fifth", "Seconds"), rows)


if __name__ == "__main__":
    main()
