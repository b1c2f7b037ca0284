"""Which remembered steps SAC takes from the run of `start_from`."""

import shutil
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same_state

import baselines_fit as bf
from baselines_fit.baselines.outliers import accepted_range
from baselines_fit.cli import jobs, seeds
from baselines_fit.cli.main import main
from baselines_fit.critics.q_critic import latest_steps
from baselines_fit.critics.replay_buffer import ReplayBuffer
from baselines_fit.trainer.warm_start import read_start
from trainer.test_goals import Reach

SMALL = {"algo": "sac", "hidden_sizes": (16, 16), "replay_ratio": 1, "steps": 200}
OLD, NEW = 2400, 400  # The first fill a block of the checkpoints, and a part of the next.


class Ledge(gym.Env):
    """A walk that ends in a fall or in time. Its attributes stand for its code."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Box(-1, 1, (1,))
    stride, fall, bonus, falls_end, noise = 0.5, -1.0, 0.0, True, 0.0

    def __init__(self, unused=0):
        self.unused = unused

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.time = self.np_random.uniform(-0.5, 0.5), 0
        return np.float32([self.x]), {}

    def step(self, action):
        self.time += 1
        self.x += self.stride * float(action[0]) + self.np_random.normal(0, 0.2)
        self.x += np.random.default_rng().normal(0, self.noise)
        fell, is_late = abs(self.x) > 1, self.time == 10
        reward = self.fall if fell else 0.1 + self.bonus * is_late
        ends = (fell, is_late) if self.falls_end else (False, fell or is_late)
        return np.float32([self.x]), reward, *ends, {}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    run = tmp_path_factory.mktemp("source")
    bf.train(Ledge, run, total_steps=OLD, evaluate_every=OLD // 2, seed=0, **SMALL)
    return run


def second(start, env=Ledge, out=None, **settings):
    return bf.train(env, out, start_from=start, total_steps=NEW, seed=1, **SMALL | settings)


def remembered(critic):
    """Return a row for each step, from the oldest on."""
    steps = latest_steps(critic, 10**6)
    columns = ("observations", "actions", "rewards", "next_observations", "terminated")
    return np.column_stack([steps[name] for name in columns])


@pytest.mark.parametrize("name", ["", "policy.npz", "best.npz"])
def test_the_same_task_begins_with_all_the_steps(name, source, tmp_path):
    steps = remembered(second(source / name, out=tmp_path).baseline)
    assert len(steps) == OLD + NEW
    np.testing.assert_array_equal(steps[:OLD], remembered(bf.load(source / "model.npz")))
    assert "begins with 2,400 steps" in (tmp_path / "debug.log").read_text()


def test_the_replayed_episodes_leave_no_trace(source):
    """While the policy waits, it takes the same steps as it does without the old ones."""
    runs = [second(start, callback=lambda *_: True) for start in (source, bf.load(source))]
    np.testing.assert_array_equal(remembered(runs[0].baseline)[OLD:], remembered(runs[1].baseline))
    assert runs[0].log[0]["AverageReturn"] == runs[1].log[0]["AverageReturn"]


@pytest.mark.parametrize(
    "edit", [{"stride": 0.4}, {"fall": -2.0}, {"bonus": 1.0}, {"falls_end": False}, {"noise": 1e-3}]
)
def test_an_environment_whose_code_has_changed_gets_none(edit, source, monkeypatch, tmp_path):
    for name, value in edit.items():
        monkeypatch.setattr(Ledge, name, value)
    assert len(remembered(second(source, out=tmp_path).baseline)) == NEW
    assert (
        "0 steps of start_from, since the environment did not"
        in (tmp_path / "debug.log").read_text()
    )


def test_rewards_that_only_come_later_are_a_change(tmp_path, monkeypatch):
    class Paying(Ledge):
        paid_at = 1

        def step(self, action):
            observation, *_ = super().step(action)
            return observation, float(self.time == self.paid_at), False, self.time == 5, {}

    bf.train(Paying, tmp_path, total_steps=600, seed=0, **SMALL)
    monkeypatch.setattr(Paying, "paid_at", 2)
    assert len(remembered(second(tmp_path, Paying).baseline)) == NEW


def test_a_source_whose_task_changed_on_the_way_gives_none(source, tmp_path, monkeypatch):
    run = shutil.copytree(source, tmp_path / "source")
    monkeypatch.setattr(Ledge, "fall", -2.0)
    bf.train(Ledge, run, resume=True, total_steps=OLD + 400)
    assert len(remembered(second(run).baseline)) == NEW


def test_steps_that_are_handed_on_again_are_still_checked(source, tmp_path, monkeypatch):
    """The run in between ends no episode of its own."""
    second(source, out=tmp_path, steps=2, callback=lambda *_: True)
    assert len(remembered(second(tmp_path).baseline)) == OLD + 2 + NEW
    monkeypatch.setattr(Ledge, "fall", -2.0)
    assert len(remembered(second(tmp_path).baseline)) == NEW


def test_a_refusal_draws_nothing_from_the_runs_chance(tmp_path):
    class Global(Ledge):
        def reset(self, **arguments):
            super().reset(**arguments)
            self.x = np.random.uniform(-0.5, 0.5)
            return np.float32([self.x]), {}

    trained = bf.train(Global, tmp_path, total_steps=600, seed=0, **SMALL).policy
    assert_same_state(second(tmp_path, Global).policy, second(trained, Global).policy)


def test_the_room_for_them_is_checked_first(source, monkeypatch):
    rows = []
    monkeypatch.setattr(ReplayBuffer, "require_room", lambda _, count: rows.append(count))
    second(source)
    assert rows == [OLD + NEW] * 2  # The first critic is on trial.


def test_other_arguments_get_none_though_the_episodes_go_the_same_way(tmp_path):
    bf.train(partial(Ledge, 1), tmp_path, total_steps=600, seed=0, **SMALL)
    counts = [len(remembered(second(tmp_path, partial(Ledge, n)).baseline)) for n in (1, 2)]
    assert counts == [600 + NEW, NEW]


def test_a_vector_gets_none(tmp_path):
    def vector():
        return gym.vector.SyncVectorEnv([Ledge] * 2, autoreset_mode="SameStep")

    bf.train(vector, tmp_path, total_steps=600, seed=0, **SMALL)
    assert len(remembered(second(tmp_path, vector).baseline)) == NEW


def test_a_smaller_memory_keeps_the_latest(source):
    steps = remembered(second(source, memory=1000).baseline)
    np.testing.assert_array_equal(steps[:600], remembered(bf.load(source / "model.npz"))[-600:])


def test_a_large_reward_that_recurred_in_the_old_steps_is_no_outlier(monkeypatch, tmp_path):
    monkeypatch.setattr(Ledge, "fall", -1000.0)
    bf.train(Ledge, tmp_path, total_steps=600, seed=0, **SMALL)
    critic = second(tmp_path, steps=2, callback=lambda *_: True).baseline
    assert remembered(critic)[600:, 2].tolist() == [0.1, 0.1]
    assert accepted_range(critic.state_dict()).ravel().tolist() == [-1000, 0.1]


def test_workers_share_the_steps_out_and_give_them_all(source, tmp_path):
    first = second(source, out=tmp_path, workers=2)
    old = remembered(bf.load(source / "model.npz"))
    np.testing.assert_array_equal(remembered(first.baseline)[: OLD // 2], old[: OLD // 2])
    steps = remembered(second(tmp_path).baseline)
    assert len(steps) == OLD + 2 * NEW
    assert set(map(tuple, old)) <= set(map(tuple, steps))


def test_goals_are_relabelled_in_them(tmp_path):
    bf.train(Reach, tmp_path, total_steps=600, seed=0, **SMALL)
    assert len(remembered(second(tmp_path, Reach).baseline)) == 600 + NEW


def test_a_resumed_source_gives_them_too(source, tmp_path):
    run = shutil.copytree(source, tmp_path / "source")
    bf.train(Ledge, run, resume=True, total_steps=OLD + 200)
    for start in (run, run / f"policy-{OLD}.npz"):
        assert len(remembered(second(start).baseline)) == OLD + 200 + NEW


def test_a_source_that_has_lost_files_gives_what_is_left(source, tmp_path):
    run = shutil.copytree(source, tmp_path / "source")
    shutil.rmtree(run / "checkpoints" / "memory")
    with pytest.warns(UserWarning, match="missing or damaged"):
        assert len(remembered(second(run).baseline)) == OLD - 2048 + NEW
    for file in (run / "checkpoints").iterdir():
        file.write_bytes(b"damaged")
    with pytest.warns(UserWarning, match="going back|without the steps of start_from") as caught:
        assert len(remembered(second(run / "best.npz").baseline)) == NEW
    assert "without the steps" in str(caught[-1].message)
    shutil.rmtree(run / "checkpoints")
    assert len(remembered(second(run).baseline)) == NEW


def test_a_source_that_forgets_while_seeds_start_from_it_is_named(tmp_path):
    bf.train(Ledge, tmp_path, total_steps=600, memory=600, seed=0, **SMALL)
    start = read_start("source", tmp_path)
    bf.train(Ledge, tmp_path, resume=True, total_steps=1000)
    with pytest.warns(UserWarning, match="later seeds get fewer"):
        assert len(remembered(second(start).baseline)) == 200 + NEW


def test_all_seeds_get_the_steps_as_they_were(tmp_path, monkeypatch):
    bf.train("Pendulum-v1", tmp_path / "first", total_steps=600, seed=0, **SMALL)
    expected = second(tmp_path / "first", "Pendulum-v1")

    def run_all(*arguments):
        bf.train("Pendulum-v1", tmp_path / "first", total_steps=1000, resume=True)
        return jobs.run_all(*arguments)

    monkeypatch.setattr(seeds, "run_all", run_all)
    command = ["train", "Pendulum-v1", "--out", str(tmp_path / "lot"), "--seeds", "1"]
    flags = ["--start-from", str(tmp_path / "first"), "--steps", "200", "--replay-ratio", "1"]
    assert main([*command, *flags, "--total-steps", str(NEW)]) == 0
    assert len(remembered(expected.baseline)) == 600 + NEW
    assert_same_state(bf.load(tmp_path / "lot" / "seed-1" / "model.npz"), expected.baseline)
