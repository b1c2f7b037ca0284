"""The critic against values that are known."""

from functools import partial
from itertools import islice

import numpy as np
import pytest
from trainers import arrays, constant, drifting, drifting_error, remembered

import baselines_fit as bf

critic_of = partial(bf.Critic, autoreset_mode="Disabled")
WITH_AND_WITHOUT_MEMORY = pytest.mark.parametrize("given", [dict, remembered])


@pytest.mark.parametrize(
    ("steps", "envs", "updates"), [(128, 8, 20), (24, 64, 20), (2048, 1, 20), (5, 8, 512)]
)
def test_a_constant_reward(steps, envs, updates):
    critic = critic_of(3, seed=0)
    for batch in islice(constant(steps, envs), updates):
        critic.update(**batch)
    np.testing.assert_allclose(critic.values(batch["observations"]), 100, atol=2)


def errors(updates, change=lambda number, rewards: rewards, given=dict, scale=1.0):
    critic = critic_of(1, seed=0)
    found = []
    for number, batch in enumerate(islice(drifting(), updates)):
        critic.update(**given({**batch, "rewards": change(number, batch["rewards"])}))
        found.append(drifting_error(lambda x: critic.values(x) / scale))
    return np.array(found)


def test_a_drifting_state_and_the_gain_from_memory():
    without = errors(50)[30:].mean()
    assert without < 8
    assert errors(50, given=remembered)[30:].mean() < 0.75 * without


@pytest.mark.parametrize(("before", "after"), [(1, 1000), (0, 1), (1, 1e-6)])
def test_rewards_that_change_their_scale(before, after):
    def rescale(number, rewards):
        return rewards * (before if number < 30 else after)

    assert errors(110, rescale, scale=after)[-20:].mean() < 8


def test_a_rare_bonus_that_recurs_counts_in_full():
    critic = critic_of(1, discount=0, seed=0)
    states = np.zeros((129, 8, 1))
    states[:4] = 1
    for number in range(30):
        bonus = 1e4 if number >= 10 else 0
        critic.update(**arrays(states, -1e-3 + bonus * states[:-1, :, 0]))
    assert critic.values([1]) == pytest.approx(1e4, rel=0.02)


@pytest.mark.parametrize("cost", [0, -1e-3])
def test_a_goal_that_is_reached_in_one_batch_of_twenty(cost):
    critic = critic_of(2, seed=0)
    rng = np.random.default_rng(0)
    for number in range(61):
        batch = arrays(rng.normal(size=(65, 8, 2)), np.full((64, 8), float(cost)))
        if number % 20 == 0:
            batch["observations"][-1] = 5
            batch["rewards"][-1] = 100
            batch["terminated"][-1] = True
        critic.update(**batch)
    assert critic.values([5, 5]) > 50  # It is 100, and is known from 32 steps of 31,232.


@WITH_AND_WITHOUT_MEMORY
@pytest.mark.parametrize("noise", [0, 1e-4])
@pytest.mark.filterwarnings("ignore:.*the reward 1000 at step 10")
def test_a_rare_bonus_keeps_its_value_through_long_gaps(noise, given):
    """It comes in one step of 2,000 on average, and then stays away for 40 batches."""
    critic = critic_of(2, seed=0)
    rng = np.random.default_rng(0)
    found = []
    for number in range(160):
        states = np.stack([rng.normal(size=(33, 8)), np.zeros((33, 8))], axis=2)
        batch = arrays(states, -1e-3 + noise * rng.normal(size=(32, 8)))
        if number < 120 and number % 8 == 3:
            states[10, 2, 1] = 1
            batch["rewards"][10, 2] = 1000
            batch["terminated"][10, 2] = True
        critic.update(**given(batch), valid=np.ones((32, 8)))
        found.append(critic.values([0, 1]))
    assert min(found[100:]) > 500  # It sags between visits, and is never forgotten.
    assert np.mean(found[100:]) == pytest.approx(1000, rel=0.25)


def test_a_rare_bonus_among_large_values_leaves_them_alone():
    critic = critic_of(3, seed=0)
    for number, batch in enumerate(islice(constant(32, 8), 14)):
        rewards = 10 * batch["rewards"]
        rewards[5, 5] += number < 2
        critic.update(**{**batch, "rewards": rewards})
    np.testing.assert_allclose(critic.values(batch["observations"]), 1000, atol=1)


@pytest.mark.parametrize("offset", [-1000, 1, 1e5])
def test_a_constant_in_every_reward_only_shifts_the_values(offset):
    plain, shifted = critic_of(1, seed=0), critic_of(1, seed=0)
    for batch in islice(drifting(), 10):
        expected = plain.update(**batch)
        found = shifted.update(**{**batch, "rewards": batch["rewards"] + offset})
    np.testing.assert_allclose(found, expected, atol=0.01)
    x = np.linspace(-2, 2, 9)[:, None]
    np.testing.assert_allclose(shifted.values(x) - 100 * offset, plain.values(x), atol=0.01)


def test_values_stay_near_0_while_all_rewards_are_equal():
    critic = critic_of(3, seed=0)
    batch = next(constant(128, 8))
    critic.update(**{**batch, "rewards": -batch["rewards"]})
    assert -50 < critic.values(batch["observations"]).mean() < 0


def test_two_heads_are_each_as_accurate_as_alone():
    scales, discounts = np.array([1, 1e4]), (0.99, 0.9)
    both = critic_of(1, heads=2, discount=discounts, seed=0)
    alone = [critic_of(1, discount=discount, seed=0) for discount in discounts]
    found = []
    for batch in islice(drifting(), 50):
        rewards = batch["rewards"][..., None] * scales
        assert both.update(**{**batch, "rewards": rewards}).shape == (128, 8, 2)
        for head, critic in enumerate(alone):
            critic.update(**{**batch, "rewards": rewards[..., head]})
            for values in (lambda x, h=head: both.values(x)[:, h], critic.values):
                scaled = lambda x, v=values, h=head: v(x) / scales[h]  # noqa: E731
                found.append(drifting_error(scaled, discounts[head]))
    together, apart = np.reshape(found, (50, 2, 2))[30:].mean(axis=0).T
    assert (together < 1.25 * apart).all()


def test_remembered_steps_of_another_policy_are_corrected():
    """Action 0 pays 0 and action 1 pays 1, so the values go from 0 to 10."""

    def values_after_the_switch(corrected):
        critic = critic_of(3, discount=0.9, seed=0)
        for number, batch in enumerate(islice(constant(128, 8), 13)):
            action = int(number >= 8)

            def log_prob(observations, actions, current=action):
                return np.where((actions == current) | (not corrected), 0, -np.inf)

            taken = np.full((128, 8), action)
            critic.update(**{**batch, "rewards": taken}, actions=taken, log_prob=log_prob)
        return critic.values(batch["observations"]).mean()

    assert values_after_the_switch(corrected=True) == pytest.approx(10, abs=0.5)
    assert values_after_the_switch(corrected=False) < 7


def test_terminations_end_the_value_and_time_limits_do_not():
    states = np.random.default_rng(0).normal(size=(129, 8, 1))
    for flag, value in (("terminated", 1), ("truncated", 2)):
        critic = critic_of(1, discount=0.5, seed=0)
        for _ in range(8):
            critic.update(**arrays(states, np.ones((128, 8)), **{flag: np.ones((128, 8))}))
        assert np.abs(critic.values(states) - value).mean() < 0.02


@pytest.mark.slow
def test_the_batches_of_a_batched_simulator():
    critic = critic_of(48, seed=0)
    found = []
    for batch in islice(drifting(24, 4096, width=48), 16):
        critic.update(**remembered(batch))
        found.append(drifting_error(critic.values, width=48))
    assert np.mean(found[-4:]) < 3


@pytest.mark.parametrize("reward", [0, 1])
def test_targets_that_stop_varying_do_no_harm(reward):
    critic = critic_of(1, hidden_sizes=(8,), seed=0)
    for number, batch in enumerate(islice(drifting(32), 300)):
        rewards = batch["rewards"] if number < 5 else np.full((32, 8), reward)
        critic.update(**batch | {"rewards": rewards, "terminated": np.ones((32, 8))})
    np.testing.assert_allclose(critic.values([[-1], [1]]), reward, atol=1e-3)
