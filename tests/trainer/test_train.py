import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import scipy.stats
from environments import Glitch
from gymnasium.envs.classic_control import PendulumEnv
from helpers import assert_same_state, python, regression, regressor, without_times

import baselines_fit as bf
from baselines_fit.cli.main import main
from baselines_fit.parallel.group import ALONE


def test_conjugate_gradient_takes_the_natural_step(engine):
    xs, ys = regression()
    raw = {"normalize_inputs": False, "normalize_outputs": False, "learn_std": False, "init_std": 2}
    optimizer = bf.ConjugateGradientOptimizer(reg_coeff=0)
    model = regressor(hidden_sizes=(), optimizer=optimizer, engine=engine, dtype="float64", **raw)
    design, before = np.hstack([xs, np.ones((300, 1))]), model.get_param_values(trainable=True)
    newton = np.linalg.lstsq(design, ys[:, 0])[0] - before
    report = model.fit(xs, ys)
    length = np.sqrt(2 * 0.01 / np.mean(np.square(design @ newton / 2)))
    np.testing.assert_allclose(
        model.get_param_values(trainable=True) - before, length * newton, atol=1e-6
    )
    assert report.mean_kl == pytest.approx(0.01)


def test_conjugate_gradients_options():
    def fit(**options):
        return regressor(
            step_size=1e4, optimizer=bf.ConjugateGradientOptimizer(**options), learn_std=False
        ).fit(*regression())

    assert fit(max_backtracks=1).stalled
    assert (
        fit(max_backtracks=30).loss_after != fit(max_backtracks=30, subsample_factor=0.2).loss_after
    )
    with pytest.warns(bf.NonFiniteWarning, match="the loss went"):
        fit(max_backtracks=1, accept_violation=True)


@pytest.mark.parametrize(("algo", "iterations", "goal"), [("trpo", 12, 300), ("vpg", 20, 100)])
def test_it_learns_cartpole(algo, iterations, goal, tmp_path):
    trained = bf.train(
        "CartPole-v1", tmp_path, algo=algo, iterations=iterations, steps=2000, seed=0
    )
    assert np.nanmax([row["AverageReturn"] for row in trained.log]) > goal
    assert_same_state(bf.load(tmp_path / "model.npz"), trained.baseline)
    policy, env = bf.load(tmp_path / "policy.npz"), gym.make("CartPole-v1")
    observation = env.reset(seed=0)[0]
    for _ in range(goal):
        observation, _, fallen, _, _ = env.step(policy.act(observation))
        assert not fallen


def test_a_gaussian_policy_learns_within_its_trust_region():
    log = bf.train("Pendulum-v1", iterations=15, steps=3000, seed=0).log
    assert log[-1]["AverageReturn"] > log[0]["AverageReturn"] + 200
    assert all(0 < row["policy_MeanKL"] <= 0.05 for row in log)


def test_the_same_seed_gives_the_same_run():
    def run(seed):
        return without_times(bf.train("Pendulum-v1", iterations=2, steps=250, seed=seed).log)

    assert run(1) == run(1) != run(2)


@pytest.mark.parametrize("what", [0, 1], ids=["observation", "reward"])
@pytest.mark.parametrize("steps", [[750], range(502, 998)], ids=["once", "throughout"])
def test_a_nan_costs_at_most_its_iteration(what, steps, tmp_path, capsys):
    settings = {"algo": "trpo", "iterations": 8, "steps": 500, "seed": 0}
    with pytest.warns(bf.NonFiniteWarning):
        log = bf.train(lambda: Glitch(what, steps), tmp_path, **settings).log
    assert [
        row["Iteration"] for row in log if row["policy_RolledBack"] or row["vf_RolledBack"]
    ] == [1]
    assert max(row["AverageReturn"] for row in log[2:]) > 2 * log[0]["AverageReturn"]
    assert main(["replay", str(tmp_path / "failures-0002.npz")]) == 0
    assert "came with the data" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("env", "baseline"),
    [
        ("environments:Structured-v0", "mlp"),
        ("environments:Pictured-v0", "conv"),
        ("FrozenLake-v1", "linear"),
        ("Blackjack-v1", "value"),
    ],
)
def test_other_observations_and_baselines(env, baseline):
    (row,) = bf.train(env, iterations=1, steps=100, baseline=baseline, seed=0).log
    assert row["NumTrajs"] > 0
    assert row["policy_RolledBack"] == row["vf_RolledBack"] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["CartPol-v1"], "Did you mean: `CartPole`"),
        (["environments:Uninstalled-v0"], "needs a package that is missing"),
        (["environments:Unsupported-v0"], "is not supported"),
        (["CartPole-v1", "--baseline", "conv"], "needs images"),
        (["CartPole-v1", "--steps", "0"], "steps must be"),
    ],
)
def test_what_cannot_be_trained_gets_one_message(arguments, message, tmp_path, capsys):
    assert main(["train", *arguments, "--out", str(tmp_path / "run")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()


def test_the_default_baseline_is_a_critic_that_remembers():
    critic = bf.train("Pendulum-v1", iterations=2, steps=300, discount=0.9, gae_lambda=0.5).baseline
    assert (type(critic), critic.discount, critic.gae_lambda) == (bf.Critic, 0.9, 0.5)
    assert len(critic.state_dict()["own.steps.rewards"]) == 600
    with pytest.raises(ValueError, match="discount is 0.9, but"):
        bf.train("Pendulum-v1", baseline=lambda env, **more: bf.Critic(env, **more), discount=0.9)


@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_the_critic_is_told_the_policys_own_probabilities(env):
    """A new policy acts alike everywhere: a standard Gaussian, or a fair coin."""
    state = bf.train(env, algo="trpo", iterations=1, steps=300, seed=0).baseline.state_dict()
    gaussian = scipy.stats.norm.logpdf(state["own.steps.sampling.actions"][:, 0])
    expected = gaussian if env == "Pendulum-v1" else np.log(0.5)
    np.testing.assert_allclose(state["own.steps.sampling.log_probs"], expected, atol=0.15)


def test_returns_are_in_the_environments_own_units():
    def rescaled():
        recorded = gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1"))
        return gym.wrappers.TransformReward(recorded, lambda reward: reward / 7)

    (row,) = bf.train(rescaled, iterations=1, steps=500, seed=0).log
    assert row["AverageReturn"] == row["AverageLength"]


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_a_lambda_reaches_workers_that_are_not_forked(method):
    code = """
import multiprocessing, sys, gymnasium, baselines_fit as bf
multiprocessing.set_start_method(sys.argv[1])
baseline = lambda env, **more: bf.ZeroBaseline(env, **more)
env = lambda: gymnasium.make("CartPole-v1")
print(bf.train(env, baseline=baseline, workers=2, iterations=1, steps=100).log[0]["TotalSteps"])
print(bf.run_workers(lambda group: group.rank, 2))
"""
    assert python(code, method).splitlines() == ["100", "[0, 1]"]


@pytest.mark.parametrize("make", [partial(gym.make, "Pendulum-v1"), PendulumEnv])
@pytest.mark.filterwarnings("ignore:the environment did not repeat")
def test_functions_that_make_different_environments_are_told_apart(make, tmp_path, capsys):
    def run(folder, gravity, seed, **more):
        bf.train(lambda: make(g=gravity), folder, iterations=1, steps=20, seed=seed, **more)

    for number, gravity in enumerate([2.0, 2.0, 10.0]):
        run(tmp_path / str(number), gravity, number)
    assert main(["show", str(tmp_path), "--json"]) == 0
    groups = json.loads(capsys.readouterr().out)["groups"]
    assert [(group["label"], group["runs"]) for group in groups] == [
        ("environment.g=2.0", ["0", "1"]),
        ("environment.g=10.0", ["2"]),
    ]
    with pytest.warns(UserWarning, match="has environment = .*2.0.*goes on with .*10.0"):
        run(tmp_path / "0", 10.0, 0, resume=True)


@pytest.mark.parametrize(
    "both", [{"iterations": 1, "total_steps": 9}, {"workers": 2, "group": ALONE}], ids="-".join
)
def test_two_ways_to_say_one_thing_are_refused(both):
    with pytest.raises(ValueError, match="not both"):
        bf.train("CartPole-v1", **both)
