"""Action masks. The environment `Doors` raises if a masked action is taken."""

import json

import gymnasium as gym
import numpy as np
import pytest
from environments import Doors
from helpers import assert_same_state, onnx_session

import baselines_fit as bf
from baselines_fit.cli.main import main

SHORT = {"steps": 256, "seed": 0}
TAXI = next(name for name in gym.registry if name.startswith("Taxi-"))


@pytest.mark.parametrize("algo", ["ppo", "trpo", "vpg"])
@pytest.mark.parametrize(("sizes", "by"), [(4, "info"), ([3, 4], "info"), ([3, 4], "method")])
def test_it_learns_to_take_the_best_open_door(algo, sizes, by):
    arguments = {"env_kwargs": {"sizes": sizes, "by": by}, "wrappers": [gym.Wrapper]}
    policy = bf.train(Doors, algo=algo, iterations=12, **arguments, **SHORT).policy
    assert bf.evaluate(policy, Doors, seed=0, **arguments).returns.mean() > 4  # Chance: 2.5.
    assert bf.evaluate(policy, Doors, seed=0, sample=True, **arguments).returns.mean() > 2


class Padded(gym.Env):
    """CartPole, with more actions that are always masked."""

    def __init__(self, extra):
        self.env = gym.make("CartPole-v1")
        self.observation_space = self.env.observation_space
        self.action_space = gym.spaces.Discrete(2 + extra)

    def action_masks(self):
        return np.arange(self.action_space.n) < 2

    def reset(self, **arguments):
        return self.env.reset(**arguments)

    def step(self, action):
        return self.env.step(action)


@pytest.mark.parametrize("algo", ["ppo", "trpo"])
def test_a_masked_action_adds_nothing_to_the_entropy_the_kl_or_the_memory(algo):
    """Two policies that differ only in the logits of masked actions must learn alike."""
    settings = {"algo": algo, "entropy": 0.1, "env_kwargs": {"extra": 3}, **SHORT}
    start = bf.train(Padded, iterations=1, **settings).policy
    results = []
    for bias in (0, 6):
        flat = start.get_param_values()
        flat[-3:] = bias
        start.set_param_values(flat)
        results.append(bf.train(Padded, start_from=start, iterations=4, **settings))
    for ours, theirs in zip(results[0].log[2:], results[1].log[2:], strict=True):
        assert 0.5 < ours["policy_Entropy"] <= np.log(2)
        assert ours["policy_MeanKL"] > 0
        for key in ("policy_Entropy", "policy_MeanKL", "vf_LossAfter"):
            assert ours[key] == theirs[key]
    assert results[1].policy.get_param_values()[-3:].tolist() == [6] * 3


@pytest.mark.parametrize("workers", [1, 2])
def test_a_run_resumes_to_the_bit_and_the_command_evaluates_it(workers, tmp_path):
    settings = {"iterations": 3, "workers": workers, "evaluate_every": 256, **SHORT}
    whole = bf.train("Doors-v0", **settings)
    bf.train("Doors-v0", tmp_path, callback=lambda *_: True, **settings)
    resumed = bf.train("Doors-v0", tmp_path, resume=True)
    assert_same_state(resumed.policy, whole.policy)
    assert_same_state(resumed.baseline, whole.baseline)
    assert main(["evaluate", str(tmp_path), "--sample"]) == 0


@pytest.mark.parametrize("sizes", [4, [3, 4]])
def test_act_and_onnx_obey_a_mask(sizes, tmp_path):
    policy = bf.train(Doors, env_kwargs={"sizes": sizes}, iterations=2, **SHORT).policy
    rng = np.random.default_rng(0)
    wanted = rng.integers(sizes, size=(20, *np.shape(sizes)))
    parts = tuple(map(np.equal.outer, wanted.reshape(20, -1).T, map(np.arange, np.ravel(sizes))))
    mask, observations = np.hstack(parts), rng.random((20, 1), np.float32)
    for given in (mask, mask.astype(np.int8), mask.tolist(), parts):
        np.testing.assert_array_equal(policy.act(observations, rng, mask=given), wanted)
    np.testing.assert_array_equal(policy.act(observations[0], mask=mask[0]), wanted[0])
    bf.export(policy, tmp_path / "p.onnx")
    session = onnx_session(tmp_path / "p.onnx")
    (actions,) = session.run(None, {"observations": observations, "mask": mask})
    np.testing.assert_array_equal(actions, wanted)

    with pytest.warns(UserWarning, match="trained with action masks"):
        policy.act(observations)
    mask[7] = False
    bad = {"row 7": mask, "must have shape": mask[:, 1:], "must hold 1": np.where(mask, 0, -1e9)}
    for message, given in bad.items():
        with pytest.raises(ValueError, match=message):
            policy.act(observations, mask=given)


@pytest.mark.parametrize(("sizes", "what"), [(4, "every action"), ([3, 4], "action's part 1")])
def test_a_step_with_no_action_is_named(sizes, what, tmp_path):
    with pytest.raises(ValueError, match=f"{what} is masked at step 3 of"):
        bf.train(Doors, env_kwargs={"sizes": sizes, "shut_at": 3}, **SHORT)
    with pytest.raises(ValueError, match="at step 0 of"):
        bf.train(Doors, tmp_path / "run", env_kwargs={"sizes": sizes, "shut_at": 0}, **SHORT)
    assert not (tmp_path / "run").exists()


def test_a_mask_that_is_missing_is_not_passed_over():
    policy = bf.train(Doors, iterations=1, **SHORT).policy
    with pytest.raises(ValueError, match="gave none at step 0"):
        bf.evaluate(policy, Doors(by=None))

    class Late(gym.Wrapper):
        def reset(self, **arguments):
            return self.env.reset(**arguments)[0], {}

    with pytest.warns(UserWarning, match="but not after a reset"):
        bf.train(TAXI, wrappers=[Late], iterations=1, **SHORT)
    bf.train(TAXI, wrappers=[Late], masks=False, iterations=1, **SHORT)


def test_a_stored_run_without_masks_goes_on_without_them(tmp_path):
    settings = {"algo": "vpg", "masks": False, **SHORT}
    whole = bf.train(TAXI, iterations=2, **settings)
    bf.train(TAXI, tmp_path, iterations=1, **settings)
    variant = json.loads((tmp_path / "variant.json").read_text())
    del variant["masks"]
    (tmp_path / "variant.json").write_text(json.dumps(variant))
    resumed = bf.train(TAXI, tmp_path, iterations=2, resume=True)
    assert_same_state(resumed.policy, whole.policy)
    assert whole.log[0]["policy_Entropy"] == pytest.approx(np.log(6), abs=0.01)


def test_a_failure_with_masks_is_replayed(tmp_path, capsys):
    with pytest.warns(bf.NonFiniteWarning):
        bf.train(Doors, tmp_path, iterations=1, learning_rate=1e30, **SHORT)
    (record,) = tmp_path.glob("failure*.npz")
    assert main(["replay", str(record)]) == 0
    assert "Repeated" in capsys.readouterr().out
