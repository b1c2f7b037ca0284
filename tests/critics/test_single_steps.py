"""A `QCritic` that is updated at every step, whose plain steps wait to be read together."""

import pickle

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same_state

import baselines_fit as bf

NAMES = ("observations", "actions", "rewards", "next_observations", "terminated", "truncated")


def calls_on(task, count):
    """Return a critic, and calls with one step of a real vector each."""
    envs = gym.make_vec(task, 2, "sync", max_episode_steps=70)
    envs.action_space.seed(0)
    action = envs.single_action_space.sample()
    observations, calls = envs.reset(seed=0)[0], []
    for _ in range(count):
        actions = envs.action_space.sample()
        following, rewards, terminated, truncated, _ = envs.step(actions)
        step = observations, actions, rewards, following, terminated, truncated
        calls.append({name: array[None] for name, array in zip(NAMES, step, strict=True)})
        calls[-1]["policy"] = lambda rows: np.array([np.zeros_like(action)] * len(rows))
        observations = following
    return bf.QCritic(envs, hidden_sizes=(8,), replay_ratio=4, seed=0), calls


def waiting(critic):
    return len(critic.state_dict().get("own.pending.rewards", ()))


def steps_by_environment(critic):
    """Follow each environment's steps back from its latest, as a λ-return's trace does."""
    state = critic.state_dict()
    steps = {name: state[f"own.steps.{name}"] for name in (*NAMES[:3], "terminated", "ends")}
    chains = []
    for row in state["own.latest"]:
        chains.append([])
        while row > 1:  # The first two rows are those of the first call.
            chains[-1].append(np.hstack([column[row] for column in steps.values()]))
            row -= state["own.steps.back"][row]
    return [np.array(chain).tolist() for chain in chains]


@pytest.mark.parametrize("task", ["Pendulum-v1", "CartPole-v1"])
def test_steps_that_wait_are_remembered_and_fitted_as_those_that_do_not(task):
    (critic, calls), (at_once, _) = calls_on(task, 300), calls_on(task, 0)
    most_waiting = rows = expected_rows = 0
    has_ended = np.zeros((1, 2), bool)
    for call in calls:
        expected_rows += at_once.update(**call, valid=~has_ended).rows
        has_ended = call["terminated"] | call["truncated"]
        own = {name: call[name].copy() for name in NAMES}
        rows += critic.update(**call | own).rows
        for array in own.values():  # A caller may use its arrays again.
            array[:] = 1
        most_waiting = max(most_waiting, waiting(critic))
    last = call | {"observations": call["next_observations"], "valid": np.ones((1, 2), bool)}
    for each in (critic, at_once):
        each.update(**last)
    assert 20 <= most_waiting <= 64
    assert rows == pytest.approx(expected_rows, abs=2048)
    assert rows > 6000
    assert steps_by_environment(critic) == steps_by_environment(at_once)


def test_a_copy_with_steps_that_wait_goes_on_alike():
    critic, calls = calls_on("Pendulum-v1", 200)
    for call in calls[:20]:
        critic.update(**call)
    copy = pickle.loads(pickle.dumps(critic))
    assert waiting(copy) == 2 * 19
    for call in calls[20:]:
        critic.update(**call)
        copy.update(**call)
    assert_same_state(critic, copy)


@pytest.mark.parametrize("name", NAMES[:4])
def test_a_step_that_is_not_finite_is_found_in_its_own_call(name):
    critic, calls = calls_on("Pendulum-v1", 6)
    for call in calls[:5]:
        critic.update(**call)
    with pytest.warns(bf.NonFiniteWarning, match=f"{name} has nan at step 0 of environment 0"):
        critic.update(**calls[5] | {name: np.nan * calls[5][name]})
    assert len(critic.state_dict()["own.steps.rewards"]) == 2 * 5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"actions": np.zeros((1, 2, 3))}, "actions must have shape"),
        ({"truncated": np.zeros(2)}, "truncated must have the shape"),
        ({"rewards": [["a", "b"]]}, "rewards must hold real numbers"),
        ({"remaining": 2}, "remaining must be"),
        ({"policy": None}, "policy must be a function"),
    ],
)
def test_a_wrong_call_is_refused_at_once_and_loses_no_step_that_waits(changes, message):
    critic, calls = calls_on("Pendulum-v1", 6)
    for call in calls[:5]:
        critic.update(**call)
    with pytest.raises((TypeError, ValueError), match=message):
        critic.update(**calls[5] | changes)
    assert len(critic.state_dict()["own.steps.rewards"]) + waiting(critic) == 2 * 5


def test_the_warning_of_an_outlier_that_waited_says_when_it_came():
    critic, calls = calls_on("Pendulum-v1", 12)
    calls[7]["rewards"][0, 1] = 1e9
    for call in calls[:11]:
        critic.update(**call)
    with pytest.warns(UserWarning, match=r"reward 1e\+09 of environment 1, 4 calls ago"):
        critic.update(**calls[11], valid=[[True, True]])
