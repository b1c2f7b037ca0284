"""`estimate_value` on the logs of one policy, against the true values of others."""

import common

common.use_one_core()

import copy
import tempfile
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
from scipy.linalg import solve_discrete_lyapunov

import baselines_fit as bf

DISCOUNT = 0.99


class Regulator(gym.Env):
    """A mass on a line, with noise. It costs to be away from 0, and to push."""

    A, B, NOISE, EFFORT = np.array([[1, 0.1], [0, 0.95]]), np.array([[0], [0.2]]), 0.05, 0.1
    observation_space = gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)
    action_space = gym.spaces.Box(-8, 8, (1,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.standard_normal(2)
        return self.state, {}

    def step(self, action):
        cost = self.state @ self.state + self.EFFORT * action @ action
        noise = self.NOISE * self.np_random.standard_normal(2)
        self.state = self.A @ self.state + self.B @ action + noise
        return self.state, -cost, False, False, {}

    @classmethod
    def value(cls, gain, starts):
        closed = np.sqrt(DISCOUNT) * (cls.A - cls.B @ gain)
        P = solve_discrete_lyapunov(closed.T, np.eye(2) + cls.EFFORT * gain.T @ gain)  # noqa: N806
        of_noise = DISCOUNT / (1 - DISCOUNT) * cls.NOISE**2 * np.trace(P)
        return -np.einsum("ni,ij,nj", starts, P, starts) / len(starts) - of_noise


def logs_of(rule, env, episodes, seed):
    with tempfile.TemporaryDirectory() as folder:
        bf.evaluate(rule, env, episodes=episodes, seed=seed, record=Path(folder, "logs.npz"))
        return bf.read_rollouts(Path(folder, "logs.npz"))[0]


def regulator(seed, episodes=2000):
    rng, logged = np.random.default_rng(seed), np.array([[0.5, 1.0]])
    env = gym.wrappers.TimeLimit(Regulator(), 100)
    paths = logs_of(lambda x: -logged @ x + rng.normal(0, 2, 1), env, episodes, seed)
    starts = np.array([path["observations"][0] for path in paths])
    for gain in np.array([[[1.5, 1.5]], [[0.3, 0.3]]]):
        policy = lambda rows, gain=gain: -rows @ gain.T  # noqa: E731
        yield paths, policy, env.action_space, Regulator.value(gain, starts)


def short_regulator(seed):
    return regulator(seed, episodes=200)


def frozen_lake(seed):
    env, rng = gym.make("FrozenLake-v1"), np.random.default_rng(seed)
    moves, rewards = np.zeros((16, 4, 16)), np.zeros((16, 4))
    for state, action in np.ndindex(16, 4):
        for chance, following, reward, ends in env.unwrapped.P[state][action]:
            moves[state, action, following] += chance * (not ends)
            rewards[state, action] += chance * reward
    values = np.zeros((16, 4))
    for _ in range(2000):
        values = rewards + DISCOUNT * moves @ values.max(axis=1)
    best = values.argmax(axis=1)
    paths = logs_of(lambda s: best[s] if rng.random() > 0.3 else rng.integers(4), env, 20_000, seed)
    yield paths, best.__getitem__, env.action_space, values[0].max()


def pendulum(seed):
    """The logs are a run of SAC's, and the policies are five from along its way."""
    policies = []

    def keep(row, policy):
        policies.append(copy.copy(policy))

    settings = {"total_steps": 6000, "steps": 500, "replay_ratio": 8, "callback": keep}
    bf.train("Pendulum-v1", algo="sac", seed=seed, **settings)
    policies, rng = [policies[n] for n in (0, 2, 3, 4, 11)], np.random.default_rng(seed)
    paths = []
    for number, policy in enumerate(policies):
        rule = lambda x, p=policy: np.clip(p.act(x) + rng.normal(0, 0.7), -2, 2)  # noqa: E731
        paths += logs_of(rule, "Pendulum-v1", 40, seed + 1000 * number)

    # The values are those of a task that goes on, so these rollouts go past the time limit.
    starts = np.array([path["observations"][0] for path in paths], np.float64)
    for policy in policies:
        angle, speed, value = np.arctan2(starts[:, 1], starts[:, 0]), starts[:, 2], 0.0
        for step in range(1000):
            (torque,) = policy.act(np.column_stack([np.cos(angle), np.sin(angle), speed])).T
            cost = ((angle + np.pi) % (2 * np.pi) - np.pi) ** 2 + 0.1 * speed**2 + 1e-3 * torque**2
            value -= DISCOUNT**step * cost.mean()
            speed = np.clip(speed + 0.05 * (15 * np.sin(angle) + 3 * torque), -8, 8)
            angle = angle + 0.05 * speed
        yield paths, policy, gym.spaces.Box(-2, 2, (1,)), value


def main():
    parser = common.parser(__doc__)
    parser.add_argument("--first-seed", type=int, default=0)
    first = parser.parse_args().first_seed
    rows = []
    for task in (regulator, short_regulator, frozen_lake, pendulum):
        for seed in range(first, first + 3):
            for paths, policy, space, true in task(seed):
                with warnings.catch_warnings(record=True, action="always") as caught:
                    value = bf.estimate_value(paths, policy, space, seed=seed).value
                error, warned = f"{(value - true) / abs(true):+.1%}", "yes" * bool(caught)
                rows.append((task.__name__, seed, f"{true:.4g}", f"{value:.4g}", error, warned))
    common.print_table(("Task", "Seed", "True", "Estimate", "Error", "Warned"), rows)


if __name__ == "__main__":
    main()
