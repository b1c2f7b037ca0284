"""Rare numbers that are true count in full, and a lone false one does no lasting harm."""

from contextlib import nullcontext
from functools import partial
from itertools import islice

import numpy as np
import pytest
from groups import BOTH_KINDS
from gymnasium import spaces
from helpers import Row
from trainers import (
    ACTIONS,
    arrays,
    as_paths,
    drifting,
    drifting_error,
    regulated,
    regulator,
    regulator_errors,
    remembered,
)

import baselines_fit as bf

IGNORING_OUTLIERS = pytest.mark.filterwarnings("ignore:.*(times the size|stds from its mean)")


def small_q_critic(width=1, **arguments):
    usual = {"discount": 0.9, "hidden_sizes": (64, 64), "replay_ratio": 8, "seed": 0}
    return bf.QCritic(width, ACTIONS, **usual | arguments)


def idle(observations):
    return np.zeros(len(observations))


def gusts(rng, rows, share):
    """One-step episodes that pay their gust's size, which a noisy sensor shows."""
    sizes = np.where(rng.random(rows) < share, rng.uniform(2, 6, rows), 0)
    sensor = (sizes + 0.01 * rng.normal(size=rows))[:, None]
    return sensor, sizes, 0 * sensor, np.ones(rows), np.zeros(rows)


@pytest.mark.parametrize("share", [0.03, 0.005])
def test_the_critic_tells_gusts_apart(share):
    critic, rng = bf.Critic(1, seed=0), np.random.default_rng(0)
    for _ in range(40):
        critic.update(*gusts(rng, 1024, share), actions=np.zeros(1024), log_prob=lambda o, a: a)
    np.testing.assert_allclose(critic.values([[0], [2.5], [5.5]]), [0, 2.5, 5.5], atol=0.5)


@pytest.mark.parametrize("share", [0.03, 0.005])
@pytest.mark.parametrize("calls", [1, 80])
def test_the_q_critic_tells_gusts_apart_in_one_call_or_many(calls, share):
    critic, rng = small_q_critic(replay_ratio=16), np.random.default_rng(0)
    for call in range(calls):
        sensor, *rest = gusts(rng, 20_480 // calls, share)
        critic.update(sensor, idle(sensor), *rest, policy=idle, remaining=1 - call / calls)
    np.testing.assert_allclose(critic.values([[0], [2.5], [5.5]], [0] * 3), [0, 2.5, 5.5], atol=0.6)


@pytest.mark.parametrize("way", ["arrays", "paths", "ValueBaseline"])
def test_a_first_prize_has_its_whole_advantage(way):
    baseline = bf.ValueBaseline(1, seed=0) if way == "ValueBaseline" else bf.Critic(1, seed=0)

    def advantages(batch):
        if way == "arrays":
            return baseline.update(**batch)
        bf.add_advantages(paths := as_paths(batch), baseline)
        baseline.fit(paths)
        return np.stack([path["advantages"] for path in paths], axis=1)

    *earlier, last = ({**b, "rewards": np.full((128, 8), -1e-3)} for b in islice(drifting(), 6))
    for batch in earlier:
        advantages(batch)
    last["rewards"][60, 3] = 100
    with pytest.warns(UserWarning, match="reward 100 (in path 3 )?at step 60.*6,144 steps so far"):
        assert advantages(last)[60, 3] == pytest.approx(100, abs=0.1)


@pytest.mark.parametrize("episodes", [20, 1], ids=["episodes", "one endless episode"])
def test_five_accidents_in_one_log_count_in_full(episodes):
    rewards = np.ones(10_000)
    rewards[700::2000] = -2000
    states = np.random.default_rng(0).normal(size=(10_001, 1))
    parts = zip(*(np.split(a, episodes) for a in (states[:-1], rewards, states[1:])), strict=True)
    paths = [
        {
            "observations": x,
            "actions": 0 * r,
            "rewards": r,
            "terminated": False,
            "final_observation": y[-1],
        }
        for x, r, y in parts
    ]
    critic = bf.QCritic(1, ACTIONS, seed=0, logger=(row := Row()))
    critic.fit(paths, policy=idle)
    assert row["qf_ClippedReward"] == 0
    assert abs(critic.values(states, idle(states)).mean()) < 25  # Without them it is 100.


@pytest.mark.parametrize("given", [dict, remembered])
@pytest.mark.parametrize(("size", "when"), [(-1e6, 20), (-1e12, 20), (1e20, 0)])
def test_one_false_reward_leaves_the_critics_values(size, when, given):
    spoiled, clean = bf.Critic(1, seed=0, logger=(row := Row())), bf.Critic(1, seed=0)
    for number, batch in enumerate(islice(drifting(), when + 10)):
        clean.update(**given(batch))
        noticed = nullcontext()
        if number == when:
            batch["rewards"][60, 3] = size
            noticed = pytest.warns(UserWarning, match="at step 60 of environment 3")
        with noticed:
            spoiled.update(**given(batch))
        if number == when:
            assert row["vf_ValueBound"] == pytest.approx(100 * abs(size))  # The log has the truth.
        assert drifting_error(spoiled.values) < drifting_error(clean.values) + 2


@pytest.mark.parametrize("when", [0, 45])
@pytest.mark.parametrize(
    ("name", "value"), [("rewards", -1e6), ("rewards", -1e12), ("observations", 1e6)]
)
def test_one_false_number_is_not_replayed_into_the_action_values(name, value, when):
    critic, policy = small_q_critic(logger=(row := Row())), regulator()
    for number, batch in enumerate(islice(regulated(), 60)):
        noticed = nullcontext()
        if number == when:
            batch[name] = batch[name].copy()
            batch[name][20, 1] = value
            noticed = pytest.warns(UserWarning, match="at step 20 of environment 1")
        with noticed:
            critic.update(**batch, policy=policy, remaining=1 - number / 60)
    of_values, of_gradients = regulator_errors(critic.values, critic.gradients)
    assert of_values < 0.1
    assert of_gradients < 0.4
    assert row["qf_ClippedReward"] == (abs(value) if name == "rewards" else 0)


def still_clipped(rewards, steps, ends=(), as_calls=None, replay_ratio=256):
    """Give two environments' rewards in calls of so many steps, and return the log's outlier."""
    critic = small_q_critic(
        hidden_sizes=(), replay_ratio=replay_ratio, autoreset_mode="Disabled", logger=(row := Row())
    )
    whole = arrays(np.zeros((len(rewards) + 1, 2, 1)), rewards, actions=0 * rewards)
    whole["truncated"][list(ends)] = True
    whole["truncated"][-1] = as_calls != "paths"  # Single steps wait until an episode ends.
    for start in range(0, len(rewards), steps):
        batch = {name: array[start : start + steps] for name, array in whole.items()}
        if as_calls == "paths":
            pieces = {"cut": True, "steps": start + np.arange(len(batch["rewards"]))}
            critic.fit([path | pieces for path in as_paths(batch)], policy=idle)
        else:
            critic.update(**batch, policy=idle)
    return row["qf_ClippedReward"]


def paying(usual, **odd):
    rewards = np.full((24, 2), float(usual))
    for place, reward in odd.values():
        rewards[place] = reward
    return rewards


@IGNORING_OUTLIERS
@pytest.mark.parametrize("steps", [1, 5, 24])
@pytest.mark.parametrize(
    ("rewards", "ends", "expected"),
    [
        (paying(1, burst=(np.s_[4:13, 0], -1e6)), [], 1e6),
        (paying(1, first=((4, 0), -1e6), second=((12, 0), -3e6)), [], 3e6),
        (paying(1, first=((4, 0), -1e6), second=((12, 0), -3e6)), [8], 0),
        (paying(1, first=((4, 0), -1e6), second=((4, 1), -3e6)), [], 0),
        (paying(1, first=((4, 0), -1e6), second=((12, 1), -3e6)), [], 0),
        (paying(1, first=((4, 0), -1e6), second=((12, 1), -1e12)), [], 1e12),
        (paying(1, very_first=((0, 0), -1e6)), [], 1e6),
        (paying(0, prize=((4, 0), 10)), [], 0),
        (paying(0, glitch=((4, 0), -1e6)), [], 1e6),
        (paying(1e9), [], 0),
    ],
)
def test_episodes_count_and_calls_do_not(rewards, ends, expected, steps):
    assert still_clipped(rewards, steps, ends) == expected
    if not ends:
        assert still_clipped(rewards, steps, as_calls="paths") == expected


@IGNORING_OUTLIERS
@pytest.mark.parametrize(("second", "expected"), [(1000, 1e6), (1998, 1e6), (1999, 0)])
def test_an_endless_episode_repeats_a_reward_after_a_thousand_steps(second, expected):
    rewards = np.ones((2000, 2))
    rewards[[999, second], 0] = -1e6
    assert still_clipped(rewards, 500, replay_ratio=1) == expected


def outlier_after_one_on_each_rank(group):
    critic = small_q_critic(group=group, logger=(row := Row()))
    found = []
    for number, batch in enumerate(islice(regulated(), 2)):
        if number == group.rank:
            batch["rewards"][20, 1] = -1e6
        with (
            pytest.warns(UserWarning, match="step 20")
            if number == group.rank == 0
            else nullcontext()
        ):
            critic.update(**batch, policy=idle)
        found.append(row["qf_ClippedReward"])
    return found


@BOTH_KINDS
def test_another_ranks_episode_is_a_second_one(launch):
    assert list(launch(outlier_after_one_on_each_rank, 2)) == [[1e6, 0]] * 2


def test_the_value_baseline_leaves_out_the_returns_that_an_outlier_reaches():
    baseline = bf.ValueBaseline(1, seed=0)

    def fitted_rows(batch):
        batch["rewards"][60, 3] = -1e9
        bf.add_advantages(paths := as_paths(batch), baseline)
        return baseline.fit(paths).rows

    batches = drifting()
    with pytest.warns(UserWarning, match="in path 3 at step 60"):
        assert fitted_rows(next(batches)) == 1024 - 61
    assert np.abs(baseline.predict({"observations": [[0], [1]], "steps": [0, 0]})).max() < 100
    assert fitted_rows(next(batches)) == 1024


def mean_slope(change):
    """The learned dV/dx in the last 20 of 50 updates, with a second input that is of no use."""
    critic = bf.Critic(2, seed=0)
    slopes = []
    for number, batch in enumerate(islice(drifting(width=2), 50)):
        states = np.concatenate([batch["observations"], batch["next_observations"][-1:]])
        critic.update(**arrays(change(number, states), batch["rewards"]))
        slopes.append(critic.values([0.5, 1]) - critic.values([-0.5, 1]))
    return np.mean(slopes[30:])


def spoiled(when, rows, number, observations):
    if number == when:
        observations[rows] *= 1e12
    return observations


@pytest.mark.parametrize(
    "change",
    [
        partial(spoiled, 0, (5, 0)),
        partial(spoiled, 15, (5, 0)),
        partial(spoiled, 15, slice(None)),
    ],
    ids=["in the first batch", "later", "a whole batch"],
)
def test_observations_that_are_far_out(change):
    with pytest.warns(UserWarning, match="of the observation at step .* stds from its mean"):
        assert mean_slope(change) == pytest.approx(1 / 0.109, rel=0.15)


@pytest.mark.parametrize("before", [0, 1e-6])
def test_an_input_that_wakes_up_late(before):
    slope = mean_slope(lambda number, states: states * [1, before if number < 15 else 1])
    assert slope == pytest.approx(1 / 0.109, rel=0.15)


@pytest.mark.parametrize("when", [0, 3])
def test_a_false_value_does_not_hide_a_flag_that_is_seldom_raised(when):
    critic, rng = bf.Critic(1, seed=0), np.random.default_rng(0)
    for number in range(12):
        flags = np.float64(rng.random(1024) < (0.05 if number >= when else 0))
        seen = flags[:, None].copy()
        seen[7] = 1e6 if number == when else seen[7]
        with pytest.warns(UserWarning, match="at step 7") if number == when else nullcontext():
            critic.update(seen, flags, seen - 1, np.ones(1024), np.zeros(1024))
    np.testing.assert_allclose(critic.values([[0], [1]]), [0, 1], atol=0.1)


def test_a_rare_discrete_state_is_no_gust():
    space = spaces.Dict(cell=spaces.Discrete(2), sensor=spaces.Box(0, 1, (1,)))
    rare = np.arange(2000) % 500 == 0
    observations, ends = {"cell": rare * 1, "sensor": rare[:, None] * 1.0}, np.ones(2000)
    critic = bf.Critic(space, autoreset_mode="Disabled", seed=0)
    critic.update(observations, ends, observations, ends, ends)
    np.testing.assert_allclose(critic.state_dict()["x_std"], [[0.3, 0.3, rare.std()]], rtol=1e-6)
