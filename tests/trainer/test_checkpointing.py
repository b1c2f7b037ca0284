"""How often `train` writes a checkpoint, and which policies it keeps."""

import pytest
from environments import Toy
from helpers import assert_same_state

import baselines_fit as bf
from baselines_fit.cli.main import main
from baselines_fit.runs import run

SHORT = {"steps": 64, "iterations": 12, "seed": 0}


class Clock:
    """An iteration takes ``seconds``, and a checkpoint takes one."""

    def __init__(self, seconds, monkeypatch):
        self.seconds, self.now, self.saved = seconds, 0.0, []
        save = bf.Checkpoints.save

        def timed_save(checkpoints, step):
            self.saved.append(step)
            self.now += 1
            return save(checkpoints, step)

        monkeypatch.setattr(bf.Checkpoints, "save", timed_save)
        monkeypatch.setattr(run, "time", self)

    def perf_counter(self):
        return self.now

    def callback(self, row, policy):
        self.now += self.seconds


@pytest.mark.parametrize(
    ("seconds", "every", "saved"),
    [
        (1, None, [0, 1, 12]),
        (25, None, [0, 1, 5, 9, 12]),
        (100, None, list(range(13))),
        (100, 5, [0, 5, 10, 12]),
    ],
)
def test_checkpoints_take_a_hundredth_of_the_time(seconds, every, saved, monkeypatch, tmp_path):
    clock = Clock(seconds, monkeypatch)
    bf.train(Toy, tmp_path, callback=clock.callback, checkpoint_every=every, **SHORT)
    assert clock.saved == saved


def test_a_resume_repeats_the_iterations_since_the_last_one(monkeypatch, tmp_path):
    whole = bf.train(Toy, **SHORT)
    Clock(0, monkeypatch)
    with pytest.raises(ZeroDivisionError):
        bf.train(Toy, tmp_path, callback=lambda row, _: 0 / (7 - row["Iteration"]), **SHORT)
    resumed = bf.train(Toy, tmp_path, resume=True)
    assert len(resumed.log) == 11
    assert list(bf.read_log(tmp_path)["Iteration"]) == list(range(12))
    assert_same_state(resumed.policy, whole.policy)


@pytest.mark.parametrize(("flags", "folder"), [([], "."), (["--seeds", "3"], "seed-3")])
def test_the_flag(flags, folder, tmp_path):
    length = ["--steps", "64", "--iterations", "7", "--checkpoint-every", "3"]
    assert main(["train", "CartPole-v1", "--out", str(tmp_path), *length, *flags]) == 0
    assert bf.Checkpoints(tmp_path / folder / "checkpoints", {}).steps() == [3, 6, 7]


def test_a_number_needs_a_directory_and_must_be_positive(tmp_path):
    with pytest.raises(ValueError, match="need out"):
        bf.train(Toy, checkpoint_every=2)
    with pytest.raises(ValueError, match="checkpoint_every must be"):
        bf.train(Toy, tmp_path, checkpoint_every=0)


@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_an_extended_run_keeps_the_policy_that_it_had_ended_with(algo, tmp_path):
    def interrupt(row, _):
        if row["Iteration"] == 4:
            raise KeyboardInterrupt

    def kept():
        return sorted(file.name for file in tmp_path.glob("policy-*"))

    first = bf.train(Toy, tmp_path, algo=algo, steps=256, iterations=3, seed=0).policy
    bf.train(Toy, tmp_path, resume=True)
    assert kept() == []
    with pytest.raises(KeyboardInterrupt):
        bf.train(Toy, tmp_path, resume=True, iterations=6, checkpoint_every=1, callback=interrupt)
    last = bf.train(Toy, tmp_path, resume=True).policy
    assert kept() == ["policy-768.npz"]
    assert_same_state(bf.load(tmp_path / "policy-768.npz"), first)
    assert_same_state(bf.load(tmp_path / "policy.npz"), last)
