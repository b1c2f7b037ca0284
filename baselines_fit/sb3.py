"""Gives Stable-Baselines3's PPO and A2C a baseline's advantages in place of their critic's."""

from typing import Any

import numpy as np

from .paths.advantages import add_advantages
from .paths.path import Path
from .paths.recorder import PathRecorder, to_grid
from .paths.spaces import describe

try:
    from stable_baselines3.common.callbacks import BaseCallback
    from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
    from stable_baselines3.common.vec_env import VecTransposeImage
except ImportError as error:
    raise ImportError(
        "BaselineCallback needs Stable-Baselines3: pip install stable-baselines3"
    ) from error

__all__ = ["BaselineCallback"]

# A2C's rollouts are five steps long, and each fit renormalises; so short ones are fitted together.
_MIN_FIT_ROWS = 256


class BaselineCallback(BaseCallback):
    """After each rollout, replaces the buffer's values, advantages and returns; then fits.

    It uses the algorithm's gamma and gae_lambda. The algorithm's own critic still trains, unused.
    """

    def __init__(self, baseline: Any) -> None:
        super().__init__()
        if not all(callable(getattr(baseline, name, None)) for name in ("fit", "predict")):
            raise TypeError(f"baseline must have fit and predict methods, got {baseline!r}")
        self.baseline = baseline
        self._recorder: PathRecorder | None = None
        self._seen: Any = None
        self._unfitted: list[Path] = []

    def _on_training_start(self) -> None:
        if not isinstance(self.model, OnPolicyAlgorithm):
            raise TypeError(f"BaselineCallback serves PPO and A2C, got {type(self.model).__name__}")
        # A second `learn` that did not reset the environments goes on counting their steps.
        if self._recorder is None or self._seen is not self.model._last_obs:
            self._recorder = PathRecorder(self.training_env)
            self._recorder.reset(self.model._last_obs)

    def _on_rollout_start(self) -> None:
        self._paths()  # What an interrupted rollout left.

    def _on_step(self) -> bool:
        # The recorder copies the rewards now; next, the algorithm adds its own bootstrap to them.
        step = [self.locals[name] for name in ("actions", "new_obs", "rewards", "dones", "infos")]
        if self._recorder is not None:
            self._recorder.add(*step)
        self._seen = self.locals["new_obs"]
        return True

    def _on_rollout_end(self) -> None:
        paths, model = self._paths(), self.model
        add_advantages(paths, self.baseline, model.gamma, model.gae_lambda, lambda_returns=True)
        buffer = model.rollout_buffer
        values, valid = to_grid(paths, "values")
        buffer.values[:] = np.where(valid, values, 0)
        buffer.advantages[:] = to_grid(paths, "advantages")[0]
        buffer.returns[:] = buffer.values + buffer.advantages
        self._unfitted += paths
        if sum(len(path["rewards"]) for path in self._unfitted) >= _MIN_FIT_ROWS:
            unfitted, self._unfitted = self._unfitted, []
            self.baseline.fit(unfitted)

    def _paths(self) -> list[Path]:
        paths = self._recorder.take() if self._recorder else []
        for path in paths:
            for key in ("observations", "final_observation"):
                path[key] = self._as_the_baseline_expects(path[key])
        return paths

    def _as_the_baseline_expects(self, observations: Any) -> Any:
        """Undo the move of an image's channels, unless the baseline was made for the moved ones."""
        env, features = self.training_env, getattr(self.baseline, "_features", None)
        if not isinstance(env, VecTransposeImage) or env.skip:
            return observations
        if features is not None and features.space == describe(env.observation_space):
            return observations
        if isinstance(observations, dict):
            moved = {key: np.moveaxis(observations[key], -3, -1) for key in env.image_space_keys}
            return observations | moved
        return np.moveaxis(observations, -3, -1)
