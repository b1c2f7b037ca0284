"""Against Stable-Baselines3 itself, where it is installed."""

import copy
import subprocess
import sys
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from environments import Counting, Pictured, Structured
from helpers import ROOT, Row, assert_same_state, python, regression, regressor
from paths.test_recorder import assert_true_to_the_environment

import baselines_fit as bf

sb3 = pytest.importorskip("stable_baselines3")
contrib = pytest.importorskip("sb3_contrib")
torch = pytest.importorskip("torch")
torch.set_num_threads(1)  # Its threads would spin while the other tests have the second core.
pytestmark = pytest.mark.slow
DummyVecEnv = sb3.common.vec_env.DummyVecEnv


def counting_envs():
    return DummyVecEnv([partial(Counting, length) for length in (4, 7)])


class ItsOwnCritic:
    """With this baseline, the callback must give what the algorithm computed itself."""

    def __init__(self, model):
        self.model, self.fitted = model, []

    def predict(self, path):
        with torch.no_grad():
            return self.model.policy.predict_values(torch.as_tensor(path["observations"]))

    def fit(self, paths):
        self.fitted += paths


@pytest.mark.parametrize("algorithm", ["PPO", "A2C"])
def test_advantages_match_the_buffers_on_a_real_rollout(algorithm):
    compared = []

    class Comparing(bf.BaselineCallback):
        def _on_rollout_end(self):
            buffer = self.model.rollout_buffer
            theirs = np.array([buffer.values, buffer.advantages, buffer.returns])
            buffer.values[:] = buffer.advantages[:] = buffer.returns[:] = np.nan
            super()._on_rollout_end()
            np.testing.assert_allclose(
                [buffer.values, buffer.advantages, buffer.returns], theirs, atol=1e-4
            )
            compared.append(True)

    model = getattr(sb3, algorithm)(
        "MlpPolicy", counting_envs(), n_steps=64, gamma=0.9, gae_lambda=0.8, seed=0
    )
    callback = Comparing(critic := ItsOwnCritic(model))
    model.learn(256, callback).learn(256, callback, reset_num_timesteps=False)
    assert len(compared) == 4
    assert sum(len(path["rewards"]) for path in critic.fitted) == 512
    for path in critic.fitted:
        assert_true_to_the_environment(path)


def test_value_baseline_learns_under_a2cs_short_rollouts():
    envs = counting_envs()
    baseline = bf.ValueBaseline(envs, seed=0)
    sb3.A2C("MlpPolicy", envs, gamma=0.5, seed=0).learn(6000, bf.BaselineCallback(baseline))
    values = baseline.predict({"observations": [[4, 2], [4, 3]], "steps": [2, 3]})
    np.testing.assert_allclose(values, [3 + 0.5 * 4, 4], atol=0.4)


class Still(Pictured):
    """It always shows one image, so a baseline's mean input shows the order of the pixels."""

    image = np.random.default_rng(0).integers(0, 256, Pictured.observation_space.shape, np.uint8)

    def observe(self):
        return self.image


def test_images_come_back_in_the_environments_order():
    baseline = bf.GaussianConvBaseline(
        Still(), regressor_args={"optimizer": bf.AdamOptimizer(max_epochs=1)}
    )
    sb3.A2C("CnnPolicy", Still(), n_steps=256).learn(256, bf.BaselineCallback(baseline))
    np.testing.assert_allclose(baseline.state_dict()["x_mean"][0], Still.image.ravel())


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_real_tensors(dtype):
    xs, ys = (torch.tensor(a, requires_grad=True).to(getattr(torch, dtype)) for a in regression())
    model, from_lists = regressor(), regressor()
    model.fit(xs, ys)
    from_lists.fit(xs.tolist(), ys.tolist())
    np.testing.assert_allclose(model.predict(xs), from_lists.predict(xs), atol=1e-4)
    np.testing.assert_array_equal(model.predict(xs), model.predict(xs.tolist()))


def quick_ppo(envs, **arguments):
    arguments = {"n_steps": 128, "n_epochs": 1, "batch_size": 256, "seed": 0, **arguments}
    return sb3.PPO("MlpPolicy", envs, **arguments)


class Watching(bf.BaselineCallback):
    """Keeps the least and the greatest value of each rollout."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.extremes = []

    def _on_rollout_end(self):
        super()._on_rollout_end()
        values = self.model.rollout_buffer.values
        self.extremes.append((values.min(), values.max()))


@pytest.mark.parametrize("baseline", [None, bf.ValueBaseline(3, seed=0)], ids=["critic", "value"])
def test_a_constant_reward_has_its_value_across_resets(baseline):
    callback = Watching(baseline)
    quick_ppo(DummyVecEnv([partial(gym.make, "Constant-v0")] * 8)).learn(50 * 1024, callback)
    np.testing.assert_allclose(callback.extremes[-16:], 100, atol=5)


class Masked(Counting):
    def action_masks(self):
        return np.array([True, self.time % 2 == 0])


@pytest.mark.parametrize(
    ("algorithm", "policy", "remembers"),
    [
        (sb3.PPO, "MlpPolicy", True),
        (sb3.A2C, "MlpPolicy", True),
        (contrib.TRPO, "MlpPolicy", True),
        (contrib.MaskablePPO, "MlpPolicy", True),
        (contrib.RecurrentPPO, "MlpLstmPolicy", False),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_each_algorithm_gets_the_critics_advantages(algorithm, policy, remembers):
    envs = DummyVecEnv([partial(Masked, length) for length in (4, 7)])
    brief = {"n_epochs": 1} if "PPO" in algorithm.__name__ else {}
    model = algorithm(policy, envs, n_steps=128, gamma=0.5, gae_lambda=0.8, seed=0, **brief)
    callback = bf.BaselineCallback()
    model.learn(8 * 256, callback)
    critic, buffer = callback.baseline, model.rollout_buffer
    assert (critic.discount, critic.gae_lambda) == (0.5, 0.8)
    np.testing.assert_allclose(critic.values([[4, 2], [4, 3]]), [3 + 0.5 * 4, 4], atol=0.4)
    assert np.abs(buffer.advantages).mean() < 0.4
    before = copy.copy(critic)
    model.learn(256, callback, reset_num_timesteps=False)
    np.testing.assert_allclose(
        buffer.values.ravel(), before.values(buffer.observations).ravel(), 1e-5
    )
    state = critic.state_dict()
    assert (len(state["own.steps.rewards"]) > 0) == remembers
    if remembers:
        np.testing.assert_allclose(
            np.sort(state["own.steps.sampling.log_probs"][-256:]),
            np.sort(buffer.log_probs, axis=None),
            atol=1e-5,
        )


class Keyed(Structured):
    observation_space = gym.spaces.Dict(
        image=Pictured.observation_space, time=gym.spaces.Discrete(10)
    )
    action_space = gym.spaces.Box(-1, 1, (2, 2))

    def observe(self):
        return {"image": Pictured.observe(self), "time": self.time}


def test_dicts_of_images_and_continuous_actions():
    model = sb3.A2C("MultiInputPolicy", Keyed(), n_steps=32, seed=0)
    model.learn(64, callback := bf.BaselineCallback())
    remembered = callback.baseline.state_dict()["own.pending.sampling.log_probs"]
    np.testing.assert_allclose(remembered, model.rollout_buffer.log_probs.ravel(), atol=1e-4)


def test_the_critic_belongs_to_the_model(tmp_path):
    model = quick_ppo(counting_envs())
    model.set_logger(sb3.common.logger.configure(str(tmp_path), ["csv"]))
    first, second, third = (bf.BaselineCallback() for _ in range(3))
    model.learn(256, first).learn(256, second)
    model.logger.close()
    assert second.baseline is first.baseline
    assert second.baseline.state_dict()["x_count"] == 512
    assert bf.read_log(tmp_path)["vf_ExplainedVariance"].notna().sum() == 2

    model.save(tmp_path / "model.zip")
    loaded = sb3.PPO.load(tmp_path / "model.zip", counting_envs())
    loaded.save(tmp_path / "again.zip")
    loaded = sb3.PPO.load(tmp_path / "again.zip", counting_envs()).learn(0, third)
    assert_same_state(third.baseline, first.baseline, generator=True)
    loaded.gamma = 0.9
    loaded.learn(256, third)
    assert (third.baseline.discount, third.baseline.state_dict()["x_count"]) == (0.9, 768)

    without_us = "import sys; sys.modules['baselines_fit'] = None; import stable_baselines3 as s"
    python(without_us + "; s.PPO.load(sys.argv[1])", tmp_path / "model.zip")


def test_a_critic_that_is_passed_in_keeps_its_logger_and_discount():
    log = Row()
    critic = bf.Critic(2, logger=log)
    quick_ppo(counting_envs()).learn(256, bf.BaselineCallback(critic))
    assert "vf_LossAfter" in log
    with pytest.raises(ValueError, match="discount is 0.9, but"):
        quick_ppo(counting_envs(), gamma=0.9).learn(256, bf.BaselineCallback(critic))


def test_new_callbacks_go_on_where_the_last_stopped():
    model = sb3.A2C("MlpPolicy", Counting(901), n_steps=50, seed=0)
    baseline = ItsOwnCritic(model)
    for _ in range(3):
        model.learn(200, callback=bf.BaselineCallback(baseline), reset_num_timesteps=False)
    assert np.concatenate([path["steps"] for path in baseline.fitted]).tolist() == list(range(600))


def test_two_callbacks_each_get_every_step():
    model = quick_ppo(counting_envs())
    baselines = [ItsOwnCritic(model), ItsOwnCritic(model)]
    model.learn(256, [bf.BaselineCallback(baseline) for baseline in baselines])
    assert [sum(len(p["rewards"]) for p in b.fitted) for b in baselines] == [256, 256]


def test_images_under_an_outer_wrapper():
    wrappers = sb3.common.vec_env
    envs = wrappers.VecMonitor(wrappers.VecTransposeImage(DummyVecEnv([Still])))
    baseline = bf.ValueBaseline(Still())
    sb3.A2C("CnnPolicy", envs, n_steps=256).learn(256, bf.BaselineCallback(baseline))
    np.testing.assert_allclose(baseline.state_dict()["x_mean"][0, :-1], Still.image.ravel())


@pytest.mark.parametrize(
    ("env", "steps", "gain"), [("CartPole-v1", 8, 60), ("Pendulum-v1", 2, None)]
)
def test_the_pytorch_example(env, steps, gain, tmp_path):
    flags = ["--env", env, "--total-steps", str(1024 * steps), "--out", tmp_path]
    subprocess.run([sys.executable, ROOT / "examples" / "ppo.py", *flags], check=True)
    log = bf.read_log(tmp_path)
    assert log["vf_RolledBack"].tolist() == [0] * steps
    if gain:
        assert log["AverageReturn"].iloc[-1] > log["AverageReturn"].iloc[0] + gain
