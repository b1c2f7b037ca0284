"""Each setting changes the result, and a bad value is refused before anything is written."""

import json

import numpy as np
import pytest
from helpers import assert_same_state

import baselines_fit as bf
from baselines_fit.fitting.model import core_of

SHORT = {"iterations": 3, "steps": 256, "seed": 0}


def weights(**settings):
    return bf.train("Pendulum-v1", **SHORT, **settings).policy.get_param_values()


@pytest.mark.parametrize(
    "settings",
    [
        {"clip": 0.01},
        {"epochs": 3},
        {"minibatch": 50},
        {"target_kl": 1e-5},
        {"baseline_args": {"hidden_sizes": (8,)}},
        {"baseline_args": {"gae_lambda": 0.5}},
        {"wrappers": ["gymnasium.wrappers:ClipReward(-1, 0)"]},
    ],
    ids=str,
)
def test_a_setting_changes_the_policy(settings):
    assert not np.array_equal(weights(**settings), weights())


def test_the_defaults_are_the_documented_numbers():
    given = weights(clip=0.2, epochs=10, minibatch=128, target_kl=0.03)
    np.testing.assert_array_equal(given, weights())


def test_epochs_and_minibatch_set_adams_steps():
    policy = bf.train("Pendulum-v1", **SHORT, epochs=2, minibatch=4).policy
    assert policy.state_dict()["optimizer.steps"] == 3 * 2 * 64


@pytest.mark.parametrize("algo", ["ppo", "sac"])
@pytest.mark.parametrize(("given", "widths"), [({}, (24, 8)), ({"hidden_sizes": [5]}, (5,))])
def test_the_critic_is_as_wide_as_the_policy_unless_told(algo, given, widths):
    settings = {"iterations": 1, "steps": 64, "hidden_sizes": (24, 8), "baseline_args": given}
    policy, critic, _ = bf.train("Pendulum-v1", algo=algo, **settings)
    assert core_of(critic).settings["hidden_sizes"] == widths
    assert core_of(policy).settings["hidden_sizes"] == (24, 8)


def test_a_stored_run_keeps_its_narrower_critic(tmp_path):
    settings = {"algo": "vpg", "steps": 256, "seed": 0, "hidden_sizes": (8,)}
    settings["baseline_args"] = {"hidden_sizes": (64, 64)}
    whole = bf.train("Pendulum-v1", iterations=2, **settings)
    bf.train("Pendulum-v1", tmp_path, iterations=1, **settings)
    variant = json.loads((tmp_path / "variant.json").read_text())
    del variant["baseline_args"]
    (tmp_path / "variant.json").write_text(json.dumps(variant))
    resumed = bf.train("Pendulum-v1", tmp_path, iterations=2, resume=True)
    assert_same_state(resumed.baseline, whole.baseline)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clip": 0}, "clip must be"),
        ({"clip": 0.1, "algo": "sac"}, "not a setting of sac"),
        ({"epochs": 1.5}, "epochs must be"),
        ({"minibatch": 0}, "minibatch must be"),
        ({"minibatch": 2000}, "only 1024 steps"),
        ({"target_kl": float("nan")}, "target_kl must be"),
        ({"baseline_args": {"hiden_sizes": [3]}}, "baseline_args.*hiden_sizes"),
        ({"baseline_args": {"hidden_sizes": [0]}}, "baseline_args.*hidden_sizes"),
        ({"baseline_args": {"discount": 0.5}}, "discount is 0.99"),
        ({"baseline_args": {"memory": 99}, "algo": "sac"}, "memory is"),
        ({"baseline_args": {"error_file": "x"}}, "which the run sets"),
        ({"baseline_args": {"regressor_args": {"error_file": "x"}}}, "which the run sets"),
        ({"baseline_args": [1]}, "must be a dict"),
        ({"evaluate_every": 0}, "evaluate_every must be"),
        ({"callback": "print"}, "callback must be"),
        ({"callback": lambda row: None}, "callback must be"),
        ({"start_from": 3}, "start_from must be"),
        ({"start_from": "no/such/run"}, "no/such/run"),
        ({"masks": True}, "masks needs"),
        ({"log_info": [3]}, "log_info must be"),
        ({"log_info": ["AverageReturn"]}, "log's own keys"),
        ({"wrappers": [3]}, "wrappers must be"),
        ({"wrappers": ["FlattenObservation"]}, "MODULE:NAME"),
        ({"wrappers": ["no_such_module:Name"]}, "cannot be imported"),
        ({"wrappers": ["gymnasium.wrappers:Nothing"]}, "cannot be imported"),
        ({"wrappers": ["gymnasium.wrappers:TimeLimit(len('a'))"]}, "plain values"),
        ({"wrappers": ["gymnasium.wrappers:FrameStackObservation"]}, "stack_size"),
        ({"wrappers": [lambda env: None]}, "must return an environment"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_value_is_refused_before_any_file(settings, message, tmp_path):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        bf.train("Pendulum-v1", tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_the_advantages_have_the_runs_lambda_whatever_the_critics_is():
    """The first advantages come from values of 0, so only that λ bears on the first update."""

    def policy(own_lambda, gae_lambda):
        def critic(env, **arguments):
            return bf.Critic(env, gae_lambda=own_lambda, **arguments)

        settings = {"iterations": 1, "steps": 256, "seed": 0, "gae_lambda": gae_lambda}
        return (
            bf.train("CartPole-v1", baseline=critic, **settings).policy.get_param_values().tolist()
        )

    assert policy(0.5, 0.5) == policy(0.9, 0.5) != policy(0.9, 0.9)
