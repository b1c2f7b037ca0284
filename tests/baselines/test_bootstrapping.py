"""Values stay within what the rewards allow when they are bootstrapped, and `show` says if not."""

import gymnasium as gym
import numpy as np
import pytest
from analysis.test_show import shown
from environments import Spike
from helpers import DATA, Row, episodes

import baselines_fit as bf


def loop(baseline, steps, iterations, log=None):
    """A user's loop on the constant reward; it gives each iteration's values."""
    envs = gym.make_vec("Constant-v0", 8, vectorization_mode="sync")
    recorder = bf.PathRecorder(envs)
    recorder.reset(envs.reset(seed=0)[0])
    actions = np.zeros(8, int)
    values = []
    for _ in range(iterations):
        for _ in range(steps):
            recorder.add(actions, *envs.step(actions))
        paths = recorder.take()
        bf.add_advantages(paths, baseline)
        baseline.fit(paths)
        values.append(np.concatenate([path["values"] for path in paths]))
        if log is not None:
            log.dump_tabular()
    return values


def kinds_found(capsys, run):
    return [finding["kind"] for finding in shown(capsys, run, "--json")["runs"][0]["findings"]]


@pytest.mark.parametrize("kind", [bf.ValueBaseline, bf.LinearFeatureBaseline])
@pytest.mark.parametrize(("steps", "settled", "iterations"), [(128, 8, 25), (24, 40, 90)])
def test_a_constant_reward_settles(kind, steps, settled, iterations, tmp_path, capsys):
    with bf.TabularLogger(tmp_path) as log:
        values = loop(kind(3, seed=0, logger=log), steps, iterations, log)
    np.testing.assert_allclose(np.concatenate(values[settled:]), 100, atol=5)
    assert "runaway_values" not in kinds_found(capsys, tmp_path)


@pytest.mark.parametrize("baseline", ["critic", "value"])
def test_a_constant_reward_in_train(baseline):
    settings = {"steps": 256, "iterations": 40, "discount": 0.99, "seed": 0}
    log = bf.train("Constant-v0", baseline=baseline, **settings).log
    for key in ("vf_TargetMean", "vf_ValueMaxAbs"):
        np.testing.assert_allclose([row[key] for row in log[20:]], 100, atol=5)


def test_the_linear_baseline_without_a_time_limit():
    def endless():
        return gym.make("Pendulum-v1").unwrapped

    log = bf.train(endless, baseline="linear", steps=500, iterations=40, seed=0).log
    assert max(row["vf_TargetMaxAbs"] for row in log) < 2000


@pytest.mark.parametrize("kind", [bf.ValueBaseline, bf.LinearFeatureBaseline])
def test_the_step_number_is_not_extrapolated(kind):
    baseline = kind(3, seed=0)
    baseline.fit(episodes(length=40))
    values = baseline.predict({"observations": np.ones((4, 3)), "steps": [0, 39, 40, 5000]})
    assert values[0] > values[1] + 10
    assert values[1] == values[2] == values[3]


def test_a_longer_whole_episode_gets_rllabs_cubic():
    baseline = bf.LinearFeatureBaseline(3)
    baseline.fit(episodes(length=40))
    cubic = np.polyval(baseline.get_param_values()[[8, 7, 6, 9]], np.arange(90) / 100)
    path = {"observations": np.zeros((90, 3)), "rewards": np.zeros(90)}
    np.testing.assert_allclose(baseline.predict(path), cubic)


@pytest.mark.parametrize("kind", [bf.ValueBaseline, bf.LinearFeatureBaseline])
def test_rescaled_returns_of_whole_episodes_keep_the_step_number(kind):
    log = Row()
    baseline = kind(1, seed=0, logger=log)
    path = {"observations": np.ones((50, 1)), "rewards": np.ones(50), "terminated": False}
    bf.add_returns([path])
    path["returns"] /= 10
    for _ in range(3):
        baseline.fit([path] * 20)
    assert log["vf_ExplainedVariance"] > 0.99
    assert "vf_ValueBound" not in log


def bootstrapped_on_one_rank(group=None):
    baseline = bf.LinearFeatureBaseline(3, group=group)
    whole, mixed = episodes(seed=0), episodes(seed=1)
    mixed[0] |= {"terminated": False, "cut": True, "returns": mixed[0]["returns"] + 1}
    baseline.fit(whole + mixed if group is None else (whole, mixed)[group.rank])
    return baseline.predict({"observations": np.ones((40, 3)), "rewards": np.ones(40)})


def test_a_group_drops_the_step_number_together():
    first, second = bf.run_workers(bootstrapped_on_one_rank, 2, start_method="spawn")
    assert len({*first, *second}) == 1
    assert first[0] == pytest.approx(bootstrapped_on_one_rank()[0])


@pytest.mark.slow
def test_one_huge_reward_does_not_stop_the_learning():
    # Step 8,000 is the last of an episode, in iteration 3.
    with pytest.warns(UserWarning, match="at step 1999 of environment 0 .8,000 steps so far"):
        log = bf.train(lambda: Spike(8000), algo="trpo", steps=2000, iterations=70, seed=0).log
    assert log[3]["MinReturn"] < -1e6
    assert np.median([row["AverageReturn"] for row in log[60:]]) > -250


@pytest.mark.slow
def test_trpo_solves_acrobot():
    log = bf.train("Acrobot-v1", algo="trpo", iterations=11, seed=0).log
    # A ZeroBaseline also gets this far, but later.
    assert np.mean([row["AverageReturn"] for row in log[-3:]]) > -130
    # No step costs more than 1, so no true value is below -100.
    assert max(row["vf_ValueMaxAbs"] for row in log) < 110


class Overshooting(bf.LinearFeatureBaseline):
    def predict(self, path):
        return 3 * super().predict(path)


def test_show_finds_values_that_run_away(tmp_path, capsys):
    with bf.TabularLogger(tmp_path) as log:
        loop(Overshooting(3, name="cost", logger=log), 128, 8, log)
    assert bf.read_log(tmp_path)["cost_ValueBound"][1:].tolist() == pytest.approx([100] * 7)
    assert "the values exceed what the rewards allow" in shown(capsys, tmp_path)


def test_show_lets_healthy_runs_be(tmp_path, capsys):
    assert "runaway_values" not in kinds_found(capsys, DATA / "format1" / "healthy")
    # A rare reward, which the latest batches did not see.
    with bf.TabularLogger(tmp_path) as log:
        for bound in [1e4, *[1] * 15]:
            for key, value in {"TargetMaxAbs": 50, "ValueMaxAbs": 50, "ValueBound": bound}.items():
                log.record_tabular(f"vf_{key}", value)
            log.dump_tabular()
    assert "runaway_values" not in kinds_found(capsys, tmp_path)
