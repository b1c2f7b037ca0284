"""SAC in the trainer: it learns, resumes, exports, and says what it cannot do."""

import json
import pickle
import subprocess
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from environments import Goal, Gusty, Pictured, Spike, Thrifty, Toy
from envs.test_odd_environments import Aiming, at, greedy_return, gusts_met
from gymnasium import spaces
from helpers import ROOT, assert_same_state, without_times
from trainer.test_policies import Stamped, exported_actions

import baselines_fit as bf
from baselines_fit.analysis.diagnosis import diagnose
from baselines_fit.analysis.reader import read_runs
from baselines_fit.cli.main import main
from baselines_fit.networks.squashed import SquashedGaussian

SMALL = {"algo": "sac", "hidden_sizes": (32, 32), "replay_ratio": 8, "seed": 0}


def sac(env, out=None, **settings):
    return bf.train(env, out, **SMALL | settings)


def findings(folder):
    (run,) = read_runs(folder, 2**30)
    return {finding.kind: finding.iterations for finding in diagnose(run)}


def test_the_defaults_solve_pendulum_in_five_thousand_steps(tmp_path, capsys):
    flags = ["--algo", "sac", "--total-steps", "5000", "--out", str(tmp_path)]
    assert main(["train", "Pendulum-v1", *flags]) == 0
    assert bf.evaluate(bf.load(tmp_path), "Pendulum-v1", episodes=30, seed=0).returns.mean() > -200
    assert isinstance(bf.load(tmp_path / "model.npz"), bf.QCritic)
    assert main(["evaluate", str(tmp_path), "--episodes", "2"]) == 0
    assert main(["show", str(tmp_path)]) == 0
    assert capsys.readouterr().out.endswith("Nothing looks amiss.\n")


def test_the_entropy_and_its_gradient_are_those_of_the_density():
    distribution, rng = SquashedGaussian(1), np.random.default_rng(0)
    noise = rng.standard_normal((400_000, 1))
    outputs = np.tile([0.7, -0.3], (len(noise), 1))
    values, entropy = distribution.draw(outputs, noise)
    density, edges = np.histogram(values, 500, density=True)
    density = density[density > 0]
    assert entropy.mean() == pytest.approx(
        -(density * np.log(density)).sum() * np.diff(edges)[0], abs=0.01
    )

    def objective(outputs):
        values, entropy = distribution.draw(outputs, noise[:9])
        return 2 * values[:, 0] + 3 * entropy

    slopes = [
        (objective(outputs[:9] + h) - objective(outputs[:9] - h)) / 2e-6 for h in 1e-6 * np.eye(2)
    ]
    found = distribution.draw_gradient(outputs[:9], noise[:9], values[:9], np.full((9, 1), 2), 3)
    np.testing.assert_allclose(found, np.transpose(slopes), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"state": lambda step, x: x * [1, 1e-3 if step < 2000 else 1]},
        {"seen": at(101, 101, 1e6)},
        {"seen": at(4101, 4101, 1e6)},
        {"paid": lambda step, reward: -1e6 if step == 101 else reward},
        {"paid": lambda step, reward: -1e12 if step == 4101 else reward},
        {"paid": lambda step, reward: reward - 1000},
        {"paid": lambda step, reward: reward * 1e-6},
    ],
    ids=[
        "plain",
        "quiet",
        "first input",
        "later input",
        "first reward",
        "later reward",
        "offset",
        "unit",
    ],
)
@pytest.mark.filterwarnings("ignore:.*(times the size|stds from its mean)")
def test_odd_inputs_and_rewards_cost_little(changes):
    """A policy that has learned nothing gets -1.4."""
    assert greedy_return(sac(partial(Toy, [0], **changes), iterations=6).policy) > -0.05


@pytest.mark.parametrize(("bounds", "best"), [((0, 1e6), 3e5), ((-1e-3, 2e-3), 1e-3)])
def test_any_finite_bounds(bounds, best):
    policy = sac(partial(Aiming, *bounds, best), iterations=6, discount=0.5).policy
    np.testing.assert_allclose(policy.act(np.eye(2) / 2), best, rtol=0.1)


@pytest.mark.slow
def test_a_goal_is_learned_where_every_other_step_costs():
    policy = bf.train(partial(Goal, -1), algo="sac", iterations=15, seed=0).policy
    assert bf.evaluate(policy, Goal, episodes=20, seed=0).returns.mean() > 30


@pytest.mark.slow
def test_a_sparse_reward_is_searched_for():
    with pytest.warns(UserWarning, match="until another episode has one like it"):
        policy, _, log = bf.train("MountainCarContinuous-v0", algo="sac", iterations=15, seed=0)
    assert log[0]["policy_TargetEntropy"] > 0 > log[-1]["policy_TargetEntropy"]
    assert bf.evaluate(policy, "MountainCarContinuous-v0", seed=0).returns.mean() > 80


def test_a_search_ends_where_there_is_nothing_to_find():
    policy, _, log = sac(Thrifty, iterations=6)
    assert log[0]["policy_TargetEntropy"] > 0
    assert policy.act(np.eye(2) / 2).max() < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.03, 0.005])
def test_the_action_follows_the_size_of_a_rare_gust(share):
    policy = bf.train(partial(Gusty, share), algo="sac", iterations=20, seed=0).policy
    np.testing.assert_allclose(gusts_met(policy), [0, 2, 6], atol=1.2)


def test_a_dict_of_observations_is_learned_and_exported(tmp_path):
    policy = sac(Stamped, iterations=4).policy
    assert bf.evaluate(policy, Stamped, episodes=20, seed=0).returns.mean() > -0.05
    bf.export(policy, tmp_path / "policy.onnx")
    x = np.random.default_rng(0).uniform(-1, 1, (50, 2))
    batch = {"time": 1.7e9 + 100 * x[:, :1], "x": x[:, 1:]}
    found = exported_actions(tmp_path / "policy.onnx", batch)
    np.testing.assert_allclose(found, policy.act(batch), atol=1e-4)


@pytest.mark.parametrize(
    "change",
    [
        {"learning_rate": 1e-4},
        {"hidden_sizes": (16,)},
        {"replay_ratio": 4},
        {"memory": 200},
        {"steps": 500},
        {"envs": 3},
        {"discount": 0.5},
        {"baseline": partial(bf.QCritic, replay_ratio=8, hidden_sizes=(8,))},
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_setting_reaches_the_actor_and_the_critic(change):
    usual, changed = (sac(Toy, **{"steps": 600, "iterations": 1} | each) for each in ({}, change))
    assert usual.policy.act([0.1, 0.2]) != changed.policy.act([0.1, 0.2])
    assert usual.baseline.values([0.1, 0.2], [0]) != changed.baseline.values([0.1, 0.2], [0])


class Seeing(Pictured):
    action_space = spaces.Box(-1, 1, (1,))


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("CartPole-v1", {}, "needs actions in a Box.*use PPO"),
        (Seeing, {}, "cannot learn from images.*use PPO"),
        (partial(Aiming, 0, np.inf, 1), {}, "finite bounds"),
        (Toy, {"baseline": "linear"}, "has its own critic"),
        (Toy, {"baseline": bf.ZeroBaseline}, "must be a QCritic"),
        (Toy, {"memory": 10**12, "iterations": 10**9}, "give a smaller memory"),
        (Toy, {"baseline": partial(bf.QCritic)}, "replay_ratio is 8.0, but"),
        (Toy, {"gae_lambda": 0.9}, "gae_lambda"),
        (Toy, {"algo": "ppo"}, "replay_ratio"),
    ],
)
def test_what_it_cannot_do_is_refused_before_anything_is_written(env, settings, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        sac(env, tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def test_a_short_run_and_its_files_need_no_room_for_a_memory_that_stays_empty(tmp_path):
    critic = sac(Toy, tmp_path, iterations=1, steps=100, memory=10**12).baseline
    assert_same_state(critic, bf.load(tmp_path / "model.npz"))
    assert_same_state(critic, pickle.loads(pickle.dumps(critic)))


def test_the_bounds_under_a_clipping_wrapper_count():
    def clipped():
        return gym.wrappers.ClipAction(Aiming(100, 300, 250))

    policy, _, _ = sac(clipped, iterations=1, baseline=partial(bf.QCritic, replay_ratio=8))
    assert 210 < policy.act([0, 0]) < 300


def test_a_nan_from_the_environment_is_recorded_and_the_run_goes_on(tmp_path):
    env = partial(Toy, [0], paid=lambda step, reward: np.nan if step == 1100 else reward)
    with pytest.warns(bf.NonFiniteWarning):
        policy, _, _ = sac(env, tmp_path, iterations=4)
    assert findings(tmp_path) == {"rolled_back": [1]}
    assert greedy_return(policy) > -0.05
    (record,) = tmp_path.glob("failures*.npz")
    assert main(["replay", str(record)]) == 0


def test_show_names_a_lone_outlier(tmp_path):
    with pytest.warns(UserWarning, match=r"the reward -1e.06 at step \d+ of environment 0"):
        sac(partial(Spike, 600), tmp_path, iterations=3, envs=1, steps=500)
    assert findings(tmp_path) == {"clipped_reward": [1]}


@pytest.mark.parametrize(
    ("key", "factor", "kind"),
    [("policy_Entropy", 10, "collapsed_entropy"), ("qf_ValueMaxAbs", 100, "runaway_values")],
)
def test_show_names_a_figure_that_goes_astray(key, factor, kind, tmp_path):
    """No setting that was tried makes a real run do this, so a healthy log is changed."""
    log = pd.DataFrame(sac("Pendulum-v1", iterations=8, steps=300).log)
    log.loc[5:, key] = factor * log[key][2:].mean()
    log.to_csv(tmp_path / "progress.csv", index=False)
    assert findings(tmp_path) == {kind: [5, 6, 7]}


@pytest.mark.slow
def test_two_workers_learn_and_repeat():
    first, second = (sac(Toy, iterations=4, workers=2) for _ in range(2))
    assert greedy_return(first.policy) > -0.05
    assert without_times(first.log) == without_times(second.log)
    assert_same_state(first.policy, second.policy)


@pytest.mark.slow
def test_the_pytorch_example(tmp_path):
    pytest.importorskip("torch")
    flags = ["--total-steps", "2500", "--out", tmp_path]
    subprocess.run([sys.executable, ROOT / "examples" / "sac.py", *flags], check=True)
    returns = bf.read_log(tmp_path)["AverageReturn"]
    assert returns.iloc[0] < -900
    assert returns.iloc[-2:].mean() > -500
    assert findings(tmp_path) == {}


def test_a_second_core_changes_no_bit(monkeypatch):
    runs = []
    for threads in (1, 2):
        monkeypatch.setattr("baselines_fit.fitting.core.available_threads", lambda n=threads: n)
        runs.append(bf.train("Pendulum-v1", algo="sac", iterations=1, steps=700, seed=0))
    assert_same_state(runs[0].policy, runs[1].policy)
    assert_same_state(runs[0].baseline, runs[1].baseline)


@pytest.mark.parametrize(
    ("episode_steps", "total_steps", "first_update"),
    [(10, 6000, 0), (300, 12_000, 3), (999, 6000, 2)],
)
def test_a_new_actor_waits_for_five_episodes_or_a_sixth_of_the_run(
    episode_steps, total_steps, first_update
):
    make = partial(gym.make, "Pendulum-v1", max_episode_steps=episode_steps)
    run = sac(
        make, steps=500, total_steps=total_steps, callback=lambda row, _: "policy_Alpha" in row
    )
    assert len(run.log) == first_update + 1


def test_the_entropy_follows_a_target_that_falls_with_the_run():
    log = pd.DataFrame(sac(Toy, steps=500, total_steps=10_000).log[1:])
    np.testing.assert_allclose(
        log["policy_TargetEntropy"], -0.5 - log["TotalSteps"] / 1e4, atol=0.02
    )
    assert log["policy_Entropy"].iloc[-1] < -1.1 < -0.9 < log["policy_Entropy"].iloc[3]


def test_trace_lambda_reaches_the_critic(tmp_path):
    sac(Toy, tmp_path, iterations=1, steps=200, trace_lambda=0.2)
    assert json.loads(str(np.load(tmp_path / "model.npz")["settings"]))["trace_lambda"] == 0.2
    with pytest.raises(ValueError, match=r"trace_lambda is 0\.2, but the QCritic's is 0\.6"):
        sac(Toy, iterations=1, trace_lambda=0.2, baseline=partial(bf.QCritic, replay_ratio=8))


def test_the_rates_of_an_extended_run_rise_by_a_hundredth_in_a_thousand_steps(tmp_path):
    def remaining(run):
        return [float(model.state_dict()["remaining"]) for model in (run.policy, run.baseline)]

    train = partial(sac, "Pendulum-v1", tmp_path, replay_ratio=32)
    before = remaining(train(total_steps=3000))
    extended = train(total_steps=50_000, resume=True, callback=lambda *_: True)
    assert max(before) < 0.05
    np.testing.assert_allclose(remaining(extended), np.add(before, 0.01))
