import gymnasium as gym
import numpy as np
import pytest
from environments import Glitch
from helpers import assert_same_state, regression, regressor, without_times

import baselines_fit as bf
from baselines_fit.cli.main import main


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
def test_a_nan_costs_at_most_its_iteration(what, steps, tmp_path):
    with pytest.warns(bf.NonFiniteWarning):
        log = bf.train(lambda: Glitch(what, steps), tmp_path, iterations=8, steps=500, seed=0).log
    assert [
        row["Iteration"] for row in log if row["policy_RolledBack"] or row["vf_RolledBack"]
    ] == [1]
    assert max(row["AverageReturn"] for row in log[2:]) > 2 * log[0]["AverageReturn"]
    assert main(["replay", str(tmp_path / "failures-0002.npz")]) == 0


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
        (["environments:Unsupported-v0"], "Discrete or a Box"),
        (["CartPole-v1", "--baseline", "conv"], "needs images"),
        (["CartPole-v1", "--steps", "0"], "steps must be"),
    ],
)
def test_what_cannot_be_trained_gets_one_message(arguments, message, tmp_path, capsys):
    assert main(["train", *arguments, "--out", str(tmp_path / "run")]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "run").exists()
