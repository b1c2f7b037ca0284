"""The action-value critic finds values that are known, whatever is odd about its data."""

from itertools import islice

import gymnasium as gym
import numpy as np
import pytest
from helpers import Row
from trainers import ACTIONS, arrays, regulated, regulator, regulator_errors

import baselines_fit as bf


def fitted(batches, updates=150, action_space=ACTIONS, policy=None, **arguments):
    critic = bf.QCritic(
        1, action_space, **{"discount": 0.9, "seed": 0, "autoreset_mode": "Disabled", **arguments}
    )
    policy = policy or regulator()
    for number, batch in enumerate(islice(batches, updates)):
        critic.update(**batch, policy=policy, remaining=1 - number / updates)
    return critic


def quickly(batches, **arguments):
    return fitted(batches, 60, hidden_sizes=(64, 64), replay_ratio=8, **arguments)


def changed(change):
    """The regulator's batches, with the arrays that ``change`` gives."""
    return (batch | change(batch) for batch in regulated())


def assert_near(errors):
    assert errors[0] < 0.1
    assert errors[1] < 0.4


def test_the_known_answer():
    critic = fitted(regulated())
    of_values, of_gradients = regulator_errors(critic.values, critic.gradients)
    assert of_values < 0.05
    assert of_gradients < 0.4


def test_the_values_are_the_policys_and_not_those_of_the_data():
    critic = quickly(regulated(gain=0.0), trace_lambda=0)
    assert_near(regulator_errors(critic.values, critic.gradients))


def test_a_bonus_is_added_to_every_later_step():
    act = regulator()
    critic = quickly(regulated(), policy=lambda x: (act(x), np.full(len(x), 0.5)))
    later = 0.5 * 0.9 / (1 - 0.9)
    assert_near(regulator_errors(lambda x, a: critic.values(x, a) - later, critic.gradients))


@pytest.mark.parametrize(("unit", "offset"), [(1e-6, 0), (1e6, 0), (1, -1e4)])
def test_the_rewards_unit_and_offset_do_not_matter(unit, offset):
    critic = quickly(changed(lambda batch: {"rewards": unit * batch["rewards"] + offset}))
    assert_near(
        regulator_errors(
            lambda x, a: (critic.values(x, a) - offset / (1 - 0.9)) / unit,
            lambda x, a: critic.gradients(x, a) / unit,
        )
    )


@pytest.mark.parametrize(("unit", "centre"), [(1e-3, 0), (1e5, 5e5)])
def test_gradients_are_in_the_actions_units(unit, centre):
    act = regulator()
    critic = quickly(
        changed(lambda batch: {"actions": centre + unit * batch["actions"]}),
        action_space=gym.spaces.Box(centre - 3 * unit, centre + 3 * unit, (1,), np.float64),
        policy=lambda x: centre + unit * act(x),
    )
    assert_near(
        regulator_errors(
            lambda x, a: critic.values(x, centre + unit * a),
            lambda x, a: critic.gradients(x, centre + unit * a) * unit,
        )
    )


def test_observations_far_from_zero_keep_their_digits():
    act, epoch = regulator(), 1.7e9
    names = ("observations", "next_observations")
    batches = changed(lambda batch: {name: batch[name] + epoch for name in names})
    critic = quickly(batches, policy=lambda x: act(x - epoch))
    assert_near(
        regulator_errors(
            lambda x, a: critic.values(x + epoch, a), lambda x, a: critic.gradients(x + epoch, a)
        )
    )


def test_a_bonus_for_staying_alive_does_not_drown_the_rest():
    def alive(batch):
        batch["terminated"][0, 0] = batch["rewards"][0, 0] == first
        return {"rewards": batch["rewards"] + 10}

    first = next(regulated())["rewards"][0, 0]
    critic = quickly(changed(alive), discount=0.99)
    assert regulator_errors(critic.values, critic.gradients, 0.99)[1] < 0.8  # At 1 they are noise.


@pytest.mark.filterwarnings("ignore:.*the reward 1000 at step")
def test_a_rare_prize_keeps_its_value():
    """One step in 2,000 is in a state that is worth 1,000, and the others cost 0.001."""
    rng = np.random.default_rng(0)

    def batches():
        for start in range(0, 10**6, 256):
            is_rare = np.arange(start, start + 256) % 2000 == 1000
            states = np.where(is_rare, 3.0, rng.uniform(-1, 1, 256))[:, None]
            yield {
                "observations": states,
                "actions": rng.normal(size=(256, 1)),
                "rewards": np.where(is_rare, 1000, -0.001),
                "next_observations": states,
                "terminated": np.ones(256, bool),
                "truncated": np.zeros(256, bool),
            }

    values = fitted(batches(), 80).values([[3.0], [0.0]], [[0.0], [0.0]])
    np.testing.assert_allclose(values, [1000, 0], atol=100)


@pytest.mark.parametrize(("flag", "value"), [("terminated", 1), ("truncated", 10)])
def test_only_a_termination_ends_the_rewards(flag, value):
    rng = np.random.default_rng(0)

    def batches():
        while True:
            yield arrays(rng.normal(size=(65, 2, 1)), rng.normal(1, 0.1, (64, 2))) | {
                "next_observations": rng.normal(size=(64, 2, 1)),
                "actions": rng.normal(size=(64, 2, 1)),
                flag: np.ones((64, 2), bool),
            }

    values = quickly(batches()).values(*rng.normal(size=(2, 100, 1)))
    assert values.mean() == pytest.approx(value, rel=0.02)


@pytest.mark.parametrize("calls", [1, 2])
def test_a_trace_does_not_run_from_one_environment_into_the_next(calls):
    """All observations are alike, so only the environment tells whose step follows."""
    critic = bf.QCritic(1, ACTIONS, discount=0.5, trace_lambda=1, seed=0, logger=(row := Row()))
    zeros, flags = np.zeros((4, 2, 1)), np.zeros((4, 2), bool)
    steps = zeros, zeros, np.tile([0.0, 1.0], (4, 1)), zeros, flags, flags
    untrained = critic.get_param_values()
    for _ in range(calls):
        critic.set_param_values(untrained)
        critic.update(*steps, policy=np.zeros_like)
    assert row["qf_TargetMean"] == (1.875 + 1.75 + 1.5 + 1) / 8


def test_a_late_first_termination_brings_a_twin_and_keeps_the_values():
    batches, policy = regulated(), regulator()
    critic = quickly(batches)
    assert critic.state_dict()["pessimism"] == 0

    batch = next(batches)
    batch["terminated"][-1, 0] = True
    for each in (batch, *islice(batches, 10)):
        critic.update(**each, policy=policy, remaining=0)
        assert regulator_errors(critic.values, critic.gradients)[0] < 0.1
    state = critic.state_dict()
    assert state["pessimism"] > 0.3
    assert (
        0 < np.abs(np.diff(state["params"], axis=0)).mean() < 0.1 * np.abs(state["params"]).mean()
    )


def test_the_known_answer_among_many_inputs():
    """Past 32 inputs, the networks predict sums of their changes."""
    weights = np.random.default_rng(0).normal(size=40)
    critic, act = bf.QCritic(40, ACTIONS, discount=0.9, seed=0, replay_ratio=8), regulator()
    for number, batch in enumerate(islice(regulated(), 60)):
        wide = {name: batch[name] * weights for name in ("observations", "next_observations")}
        critic.update(
            **batch | wide, policy=lambda x: act(x[:, :1] / weights[0]), remaining=1 - number / 60
        )
    assert_near(
        regulator_errors(
            lambda x, a: critic.values(x * weights, a),
            lambda x, a: critic.gradients(x * weights, a),
        )
    )


@pytest.mark.parametrize(("has_terminated", "expected"), [(False, 0.45), (True, 0.7)])
def test_the_automatic_lambda_is_longer_under_pessimism(has_terminated, expected):
    critics = [bf.QCritic(1, ACTIONS, trace_lambda=each, seed=0) for each in ("auto", expected)]
    batch = next(regulated())
    batch["terminated"] = batch["terminated"].copy()
    batch["terminated"][-1] = has_terminated
    for critic in critics:
        critic.update(**batch, policy=np.zeros_like)
    np.testing.assert_array_equal(*(critic.get_param_values() for critic in critics))
