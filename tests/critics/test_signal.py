"""A reward's signal reaches the advantages whole, though a network could memorise it."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from helpers import slope

import baselines_fit as bf


def tosses(rng):
    """One-step episodes that pay ±1, with 64 inputs of noise."""
    return rng.normal(size=(512, 64)), rng.choice([-1.0, 1.0], 512)


@pytest.mark.parametrize("remembers", [False, True])
def test_through_update(remembers):
    critic = bf.Critic(64, seed=0)
    rng = np.random.default_rng(0)
    for _ in range(4):
        xs, coins = tosses(rng)
        memory = {"actions": coins, "log_prob": lambda o, a: 0 * a} if remembers else {}
        advantages = critic.update(xs, coins, xs, np.ones(512), np.zeros(512), **memory)
        assert slope(advantages, coins) == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize("fit_first", [False, True])
@pytest.mark.parametrize("kind", [bf.Critic, bf.ValueBaseline, bf.LinearFeatureBaseline])
def test_through_paths_in_either_order(kind, fit_first):
    baseline = kind(64, seed=0)
    rng = np.random.default_rng(0)
    for number in range(3):
        xs, coins = tosses(rng)
        paths = [{"observations": x[None], "rewards": [c]} for x, c in zip(xs, coins, strict=True)]
        bf.add_returns(paths)
        before = copy.copy(baseline)
        if fit_first:
            baseline.fit(copy.deepcopy(paths))
        bf.add_advantages(paths, baseline)
        if not fit_first:
            baseline.fit(paths)
        # A first fit to returns is taken for the only one, and its values are used.
        if number > 0 or kind is bf.Critic:
            assert slope([p["advantages"] for p in paths], coins) == pytest.approx(1, abs=0.1)
            np.testing.assert_allclose(paths[7]["values"], before.predict(paths[7]), atol=1e-6)


def test_other_paths_get_the_newest_values():
    critic = bf.Critic(64, seed=0)
    xs, coins = tosses(np.random.default_rng(0))
    critic.fit({"observations": xs, "rewards": coins})
    xs[1:] *= -1  # It has the same start and the same rewards.
    other = {"observations": xs, "rewards": coins}
    bf.add_advantages(other, critic)
    np.testing.assert_allclose(other["values"], critic.values(xs), atol=1e-6)


def test_while_all_rewards_are_equal_the_values_are_the_newest():
    xs, _ = tosses(np.random.default_rng(0))
    rewards, flags = -np.ones(511), np.zeros(511)
    by_arrays, by_paths = bf.Critic(64, seed=0), bf.Critic(64, seed=0)
    found = by_arrays.update(xs[:-1], rewards, xs[1:], flags, flags)
    values = by_arrays.values(xs)
    expected = bf.gae(rewards, values[:-1], values[1:], flags, flags, 0.99, 0.9)
    np.testing.assert_allclose(found, expected, atol=1e-4)

    path = {"observations": xs[:-1], "rewards": rewards, "cut": True, "final_observation": xs[-1]}
    by_paths.fit(path)
    bf.add_advantages(path, by_paths)
    np.testing.assert_allclose(path["advantages"], expected, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("remembers", [False, True])
def test_the_readmes_loop_on_humanoid(remembers):
    envs = gym.make_vec("Humanoid-v5", num_envs=8)
    envs.action_space.seed(0)
    rng = np.random.default_rng(0)
    critic = bf.Critic(envs, seed=0)
    observation = envs.reset(seed=0)[0]
    slopes = []
    for _ in range(6):
        steps = []
        for _ in range(128):
            following, *results, _ = envs.step(envs.action_space.sample())
            steps.append((observation, results[0], following, *results[1:]))
            observation = following
        observations, rewards, *rest = map(np.array, zip(*steps, strict=True))
        coins = rng.choice([-3.0, 3.0], rewards.shape)
        memory = {"actions": coins, "log_prob": lambda o, a: 0 * a} if remembers else {}
        advantages = critic.update(observations, rewards + coins, *rest, **memory)
        np.testing.assert_array_equal(advantages != 0, rewards != 0)  # Only resets pay nothing.
        slopes.append(slope(advantages[rewards != 0], coins[rewards != 0]))
    assert np.mean(slopes[2:]) == pytest.approx(1, abs=0.2)
