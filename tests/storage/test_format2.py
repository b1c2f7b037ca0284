"""Files of commit 4bb7153. Never write them again: every release must open them as they are."""

import pickle
import shutil

import numpy as np
import pytest
from helpers import DATA
from trainers import drifting, remembered

import baselines_fit as bf
from baselines_fit.cli.main import main

FORMAT2 = DATA / "format2"
with np.load(FORMAT2 / "expected.npz") as archive:
    EXPECTED = dict(archive)
XS = EXPECTED["xs"]


def opened(name):
    file = FORMAT2 / name
    return pickle.loads(file.read_bytes()) if file.suffix == ".pickle" else bf.load(file)


@pytest.mark.parametrize("name", ["critic.npz", "critic.pickle"])
def test_a_critic_predicts_as_it_did_and_has_its_memory(name):
    critic = opened(name)
    np.testing.assert_allclose(critic.values(XS[:, :2]), EXPECTED["critic"], rtol=1e-5)
    critic.update(**remembered(next(drifting(32, 8, seed=2, width=2))))
    # These are the fitted steps, the gathered ones and the new ones.
    assert len(critic.state_dict()["own.steps.rewards"]) == 1024 + 32 + 256
    np.testing.assert_allclose(critic.values(XS[:, :2]), EXPECTED["critic"], atol=2.5)


def test_a_critic_with_two_heads_on_images():
    critic = opened("image_critic.npz")
    images = EXPECTED["images"]
    np.testing.assert_allclose(critic.values(images), EXPECTED["image_critic"], rtol=1e-4)
    path = {"observations": np.tile(images, (64, 1, 1, 1)), "rewards": np.ones((256, 2))}
    assert critic.fit(path).batches


@pytest.mark.parametrize(
    ("name", "expected", "width"),
    [
        ("policy.npz", "ppo_continuous", 3),
        ("policy.pickle", "ppo_continuous", 3),
        ("ppo_continuous", "ppo_continuous", 3),
        ("ppo_discrete", "ppo_discrete", 4),
        ("wide_policy.npz", "wide_policy", 2),
        ("ppo_step_failure.npz", "ppo_step_failure", 3),
        ("ppo_data_failure.npz", "ppo_data_failure", 4),
    ],
)
def test_a_policy_acts_as_it_did(name, expected, width):
    np.testing.assert_allclose(opened(name).act(XS[:, :width]), EXPECTED[expected], atol=1e-5)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("critic_errors-0001.npz", "Repeated: the data was finite, and the step diverged"),
        ("critic_errors-0002.npz", "came with the data"),
        ("ppo_step_failure.npz", "diverged: the policy moved by a KL of"),
        ("ppo_data_failure.npz", "came with the data"),
    ],
)
def test_a_failure_record_replays(name, words, capsys):
    assert main(["replay", str(FORMAT2 / name)]) == 0
    assert words in capsys.readouterr().out


def test_a_critics_record_holds_the_critic():
    values = opened("critic_errors-0002.npz").values(XS[:, :2])
    np.testing.assert_allclose(values, EXPECTED["critic_data_record"], rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "env"), [("ppo_continuous", "Pendulum-v1"), ("ppo_discrete", "CartPole-v1")]
)
def test_a_half_finished_run_resumes(name, env, tmp_path):
    run = shutil.copytree(FORMAT2 / name, tmp_path / name)
    assert main(["train", env, "--out", str(run), "--resume"]) == 0
    log = bf.read_log(run)
    assert log["Iteration"].tolist() == list(range(6))
    # The fourth batch is the one that the stored policy, critic and environments were to give.
    for key in ("vf_TargetMean", "policy_Entropy", "policy_LearningRate"):
        np.testing.assert_allclose(log[key][:4], EXPECTED[f"{name}/{key}"][:4], rtol=1e-3)
