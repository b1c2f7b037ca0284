"""`start_from`."""

import shutil

import gymnasium as gym
import numpy as np
import pytest
from analysis.test_show import shown
from environments import Toy
from helpers import assert_same_state

import baselines_fit as bf
from baselines_fit.cli import jobs, seeds
from baselines_fit.cli.main import main
from baselines_fit.fitting.model import core_of

SHORT = {"steps": 256, "seed": 1}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    bf.train(Toy, folder / "ppo", iterations=20, steps=512, hidden_sizes=(16,), seed=0)
    bf.train(Toy, folder / "sac", algo="sac", iterations=2, hidden_sizes=(32, 32), seed=0)
    return folder


def score(policy, env=Toy):
    return bf.evaluate(policy, env, seed=0).returns.mean()


@pytest.mark.parametrize(("source", "algo"), [("ppo", None), ("ppo", "trpo"), ("sac", None)])
def test_a_trained_policy_stays_good_in_every_iteration(source, algo, runs):
    trained = bf.load(runs / source)
    scores = []
    settings = {"algo": algo, "iterations": 6, **SHORT}
    watch = lambda row, policy: scores.append(score(policy))  # noqa: E731
    _, _, log = bf.train(Toy, start_from=runs / source, callback=watch, **settings)
    assert scores[0] == pytest.approx(score(trained), abs=1e-5)
    assert len(set(scores)) > 1
    assert min(scores) > -0.2  # Doing nothing has -1.4.
    assert ["policy_Entropy" in row for row in log] == [False] * 2 + [True] * 4


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_the_trained_policy_stays_the_best_if_no_later_one_is_as_good(algo, runs, tmp_path):
    rows = []

    def paying_ever_less():
        return gym.wrappers.TransformReward(Toy(), lambda reward: reward - 0.01 * len(rows))

    settings = {"iterations": 6, "evaluate_every": 6 * 256, **SHORT}
    settings["callback"] = lambda row, _: rows.append(row)
    last = bf.train(paying_ever_less, tmp_path, start_from=runs / algo, **settings).policy
    assert ["EvalReturn" in row for row in rows] == [True, False, False, False, False, True]
    trained = pytest.approx(score(bf.load(runs / algo)), abs=1e-5)
    assert score(bf.load(tmp_path / "best.npz")) == trained != score(last)


@pytest.mark.parametrize(("steps", "iterations"), [(1000, 2), (5000, 3)])
def test_sac_waits_through_its_first_iteration_however_long(steps, iterations, runs):
    settings = {"steps": steps, "iterations": iterations, "callback": lambda *_: True}
    waited = bf.train(Toy, start_from=runs / "sac", replay_ratio=4, seed=1, **settings).policy
    assert score(waited) == score(bf.load(runs / "sac"))


def test_a_run_too_short_to_be_evaluated_is_not_scored_by_its_start(runs):
    with pytest.warns(UserWarning, match="no evaluation"):
        run = bf.train(Toy, start_from=runs / "ppo", iterations=2, evaluate_every=513, **SHORT)
    assert ["EvalReturn" in row for row in run.log] == [False, False]


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_it_resumes_exactly_without_its_source(algo, runs, tmp_path):
    source = shutil.copytree(runs / algo, tmp_path / "source")
    settings = {"iterations": 4, **SHORT}
    whole = bf.train(Toy, start_from=source, **settings)
    bf.train(Toy, tmp_path / "run", start_from=source, callback=lambda *_: True, **settings)
    shutil.rmtree(source)
    assert_same_state(bf.train(Toy, tmp_path / "run", resume=True).policy, whole.policy)


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_a_policy_in_memory_is_as_its_file_and_stays_as_it_was(algo, runs, tmp_path):
    given = bf.load(runs / algo)
    file = shutil.copy(runs / algo / "policy.npz", tmp_path)
    one, other = (bf.train(Toy, start_from=s, iterations=2, **SHORT).policy for s in (given, file))
    assert_same_state(one, other)
    assert_same_state(given, bf.load(runs / algo))


def test_a_run_that_stopped_before_its_first_checkpoint_starts_from_the_policy(runs, tmp_path):
    for name, start in (("named", runs / "ppo"), ("given", bf.load(runs / "ppo"))):
        whole = bf.train(Toy, tmp_path / "whole" / name, start_from=start, iterations=2, **SHORT)
        (tmp_path / name).mkdir()
        shutil.copy(tmp_path / "whole" / name / "variant.json", tmp_path / name)
    assert_same_state(bf.train(Toy, tmp_path / "named", resume=True).policy, whole.policy)
    with pytest.raises(ValueError, match="pass start_from again"):
        bf.train(Toy, tmp_path / "given", resume=True)


def test_sac_takes_the_critic_that_its_policy_holds():
    arguments = {"hidden_sizes": (8,), "baseline_args": {"hidden_sizes": (32,)}}
    trained, critic, _ = bf.train(Toy, algo="sac", iterations=4, **arguments, **SHORT)
    taken = bf.train(Toy, start_from=trained, iterations=1, learning_rate=1e-9, **SHORT).baseline
    rows = np.hsplit(np.random.default_rng(0).uniform(-1, 1, (50, 3)), [2])
    assert np.corrcoef(taken.values(*rows), critic.values(*rows))[0, 1] > 0.99
    with pytest.raises(ValueError, match=r"a critic with hidden_sizes = \(32,\)"):
        bf.train(Toy, start_from=trained, baseline_args={"hidden_sizes": (9,)})


def test_init_std_replaces_the_learned_one(runs):
    for given, expected in ((None, bf.load(runs / "ppo").get_param_values()[-1]), (2, np.log(2))):
        start = {"start_from": runs / "ppo", "init_std": given, "learning_rate": 1e-12}
        policy = bf.train(Toy, iterations=1, **start, **SHORT).policy
        assert policy.get_param_values()[-1] == pytest.approx(expected)


def test_actions_without_bounds_keep_their_unit():
    class Open(Toy):
        action_space = gym.spaces.Box(-np.inf, np.inf, (1,))

    trained = bf.train(Open, iterations=2, init_std=7.0, **SHORT).policy
    policy = bf.train(Open, start_from=trained, callback=lambda *_: True, **SHORT).policy
    assert policy.act([0.5, 1]) == trained.act([0.5, 1])
    with pytest.raises(ValueError, match="init_std = 7.0"):
        bf.train(Open, start_from=trained, init_std=2.0)


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        ("Pendulum-v1", {}, r"observes {'box': \[2\]}, and the environment gives {'box': \[3\]}"),
        ("MountainCar-v0", {}, r"actions {'low': \[-1.0\].* takes {'choices': 3"),
        (Toy, {"hidden_sizes": (8,)}, r"\(16,\), and this run's would have \(8,\)"),
        (Toy, {"algo": "sac"}, "a policy of ppo, and sac"),
    ],
)
def test_a_policy_that_does_not_fit_is_refused(env, settings, message, runs, tmp_path):
    with pytest.raises(ValueError, match=message):
        bf.train(env, tmp_path / "run", start_from=runs / "ppo", **settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("flags", [["--workers", "2"], ["--seeds", "0"]])
def test_the_command(flags, tmp_path):
    bf.train("Pendulum-v1", tmp_path / "first", algo="vpg", iterations=1, hidden_sizes=[5], **SHORT)
    command = ["train", "Pendulum-v1", "--out", str(tmp_path / "run"), *flags, "--steps", "64"]
    start = [
        "--start-from",
        str(tmp_path / "first"),
        "--env-arg",
        "g=12",
        "--learning-rate",
        "1e-12",
    ]
    assert main([*command, *start, "--iterations", "1"]) == main([*command, "--resume"]) == 0
    (file,) = (tmp_path / "run").rglob("policy.npz")
    policy, first = bf.load(file), bf.load(tmp_path / "first")
    np.testing.assert_allclose(policy.act(np.eye(3)), first.act(np.eye(3)), rtol=1e-4)
    assert core_of(policy).settings["algo"] == "vpg"


def test_a_run_of_one_iteration_updates_the_policy(runs):
    policy = bf.train(Toy, start_from=runs / "ppo", iterations=1, **SHORT).policy
    assert (policy.get_param_values() != bf.load(runs / "ppo").get_param_values()).any()


def test_all_seeds_start_from_the_policy_as_it_was(tmp_path, monkeypatch):
    first = bf.train("Pendulum-v1", tmp_path / "first", iterations=1, **SHORT).policy

    def run_all(*arguments):
        bf.train("Pendulum-v1", tmp_path / "first", iterations=2, resume=True)
        return jobs.run_all(*arguments)

    monkeypatch.setattr(seeds, "run_all", run_all)
    command = ["train", "Pendulum-v1", "--out", str(tmp_path / "lot"), "--seeds", "1"]
    start = ["--start-from", str(tmp_path / "first"), "--steps", "256", "--iterations", "1"]
    assert main([*command, *start]) == 0
    expected = bf.train("Pendulum-v1", start_from=first, iterations=1, **SHORT).policy
    assert_same_state(bf.load(tmp_path / "lot" / "seed-1"), expected)


def test_sacs_rates_begin_at_3_percent_and_rise_by_a_hundredth_in_a_thousand_steps(runs):
    run = bf.train(Toy, start_from=runs / "sac", total_steps=3000, seed=1)
    multipliers = [model.state_dict()["rate_multiplier"] for model in (run.policy, run.baseline)]
    np.testing.assert_allclose(multipliers, 0.06)


def test_missing_wrappers_are_named():
    wrapper = "gymnasium.wrappers:ClipReward(-1, 0)"
    trained = bf.train("Pendulum-v1", wrappers=[wrapper], iterations=1, **SHORT).policy
    with pytest.warns(UserWarning, match="ClipReward"):
        bf.train("Pendulum-v1", start_from=trained, iterations=1, **SHORT)


def test_a_kept_std_is_a_group_of_its_own(tmp_path, capsys):
    trained = bf.train("Pendulum-v1", iterations=1, **SHORT).policy
    for std in (None, 1.0):
        start = {"start_from": trained, "init_std": std}
        bf.train("Pendulum-v1", tmp_path / str(std), iterations=1, **start, **SHORT)
    assert len(shown(capsys, tmp_path, "--json")["groups"]) == 2
