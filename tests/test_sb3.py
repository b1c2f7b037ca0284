"""Against Stable-Baselines3 itself, where it is installed."""

from functools import partial

import numpy as np
import pytest
from environments import Counting, Pictured
from helpers import regression, regressor
from test_recorder import assert_true_to_the_environment

import baselines_fit as bf

sb3 = pytest.importorskip("stable_baselines3")
torch = pytest.importorskip("torch")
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
    sb3.A2C("MlpPolicy", envs, gamma=0.5, seed=0).learn(2000, bf.BaselineCallback(baseline))
    values = baseline.predict({"observations": [[4, 2], [4, 3]], "steps": [2, 3]})
    np.testing.assert_allclose(values, [3 + 0.5 * 4, 4], atol=0.4)


def test_images_come_back_in_the_environments_order():
    baseline = bf.GaussianConvBaseline(
        Pictured(), regressor_args={"optimizer": bf.AdamOptimizer(max_epochs=1)}
    )
    sb3.A2C("CnnPolicy", Pictured(), n_steps=256).learn(256, bf.BaselineCallback(baseline))
    assert baseline.state_dict()["x_mean"].mean() == pytest.approx(127.5, abs=1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_real_tensors(dtype):
    xs, ys = (torch.tensor(a, requires_grad=True).to(getattr(torch, dtype)) for a in regression())
    model = regressor()
    model.fit(xs, ys)
    np.testing.assert_array_equal(model.predict(xs), model.predict(xs.tolist()))
