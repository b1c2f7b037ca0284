"""The callback, and what it keeps with a model."""

import inspect
from collections.abc import Mapping
from pathlib import Path as FilePath
from typing import Any

import numpy as np
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.vec_env import VecTransposeImage, unwrap_vec_wrapper

from ..baselines.baseline import Baseline
from ..checks import Array
from ..critics.critic import Critic
from ..data.advantages import add_advantages
from ..data.path import Path
from ..data.recorder import to_grid
from ..envs.spaces import box_shapes, describe
from ..fitting.model import core_of
from ..fitting.saving import model_arrays, model_from
from ..storage.state_dicts import prefixed, under
from .hooks import AfterTheOthers, train_once_without_value_loss
from .recording import Recording
from .units import Units, normalization_of

# A2C's rollouts are five steps long, and each fit renormalises; so short ones are fitted together.
_MIN_FIT_ROWS = 256
_ATTRIBUTE = "baselines_fit_state"  # `model.save` stores a model's attributes, and so this one.
_UNITS = "units."
_HAS_UNITS = "has_units"


class _ModelState:
    """What callbacks keep with the model, so that a new callback goes on where the last stopped.

    It is also the critic's logger, which passes figures and failure records on to the model's.
    """

    def __init__(self, saved: Mapping[str, Array], normalizer: Any) -> None:
        self.logger: Any = None  # Each `learn` may make a new one.
        self.critic: Critic | None = None
        self.units = under(_UNITS, saved)  # These are the critic's. Without any, they are raw.
        if saved:
            source = FilePath("the critic that was saved with this model")
            self.critic = model_from(source, saved, {"logger": self})
        if saved and _HAS_UNITS not in saved:
            # It was stored in the normaliser's units, and stays in those that it has at this time.
            self.units = normalization_of(normalizer)
        self.recordings: dict[int, Recording] = {}

    @property
    def directory(self) -> str | None:
        return self.logger and self.logger.get_dir()

    def record_tabular(self, key: str, value: float) -> None:
        self.logger.record(key, value)

    def __reduce__(self) -> tuple[Any, ...]:
        # A plain dict of arrays, so that a saved model still loads where this library is absent.
        if self.critic is None:
            return dict, ({},)
        units = {_HAS_UNITS: np.array(True), **prefixed(_UNITS, self.units)}
        return dict, ({**model_arrays(self.critic), **units},)


class BaselineCallback(BaseCallback):
    """After each rollout, replaces the buffer's values, advantages and returns.

    Without an argument it makes a `Critic` from the model's observation space, ``gamma`` and
    ``gae_lambda``. That critic belongs to the model: it outlives this callback, is saved and loaded
    with the model, and logs to the model's logger. It is ``baseline`` once training has begun.

    A baseline that you pass stays yours to save, and logs to its own logger. Either way the
    algorithm's own value loss is left out of its updates. Under ``VecNormalize`` a `Critic` works
    in the environment's own units.
    """

    def __init__(self, baseline: Any = None) -> None:
        super().__init__()
        usable = all(callable(getattr(baseline, name, None)) for name in ("fit", "predict"))
        if baseline is not None and not usable:
            raise TypeError(f"baseline must have fit and predict methods, got {baseline!r}")
        self.baseline = baseline
        self._models_critic: Critic | None = None
        self._recording = Recording(baseline)
        self._last_callback = AfterTheOthers(self._after_step, self._after_rollout)
        self._is_last = True
        self._paths: list[Path] = []
        self._rewards = np.zeros(0)

    @property
    def _state(self) -> _ModelState:
        return getattr(self.model, _ATTRIBUTE)

    def _on_training_start(self) -> None:
        model = self.model
        if not isinstance(model, OnPolicyAlgorithm):
            raise TypeError(
                "BaselineCallback serves on-policy algorithms such as PPO, A2C and TRPO, "
                f"got {type(model).__name__}"
            )
        stored = getattr(model, _ATTRIBUTE, {})
        if not isinstance(stored, _ModelState):
            setattr(model, _ATTRIBUTE, _ModelState(stored, model.get_vec_normalize_env()))
        state = self._state
        state.logger = model.logger
        given = None if self.baseline is self._models_critic else self.baseline
        self._choose_critic()
        self._recording = state.recordings.setdefault(id(given), Recording(given))
        self._is_last = not self._last_callback.join(self.locals.get("callback"))

    def _on_training_end(self) -> None:
        self._last_callback.leave()

    def _choose_critic(self) -> None:
        """Use the model's critic unless a baseline was given, whose discount must agree."""
        if self.baseline is self._models_critic:
            self.baseline = self._models_critic = self._state.critic = self._critic_for_model()
        elif isinstance(self.baseline, Critic):
            self.baseline.advantage_settings(self.model.gamma, self.model.gae_lambda)

    def _critic_for_model(self) -> Critic:
        """The model's critic, made anew where the model's gamma or gae_lambda has been changed."""
        model = self.model
        old = self._state.critic
        if old is not None and (old.discount, old.gae_lambda) == (model.gamma, model.gae_lambda):
            return old
        critic = Critic(
            model.observation_space,
            discount=model.gamma,
            gae_lambda=model.gae_lambda,
            seed=model.seed,
            logger=self._state,
        )
        if old is not None:
            critic.load_state_dict(old.state_dict())
        return critic

    def _units(self) -> Units:
        """A baseline that is fitted to returns keeps no steps, and stays in the model's units."""
        normalizer = self.model.get_vec_normalize_env()
        of_critic = self._state.units if self.baseline is self._models_critic else {}
        return Units(normalizer if isinstance(self.baseline, Critic) else None, of_critic)

    def _on_rollout_start(self) -> None:
        self._recording.begin(self.model, self._units())

    def _on_step(self) -> bool:
        self._recording.add(self.locals, self._units())
        if self._is_last:
            self._after_step()
        return True

    def _after_step(self) -> None:
        self._recording.note_rewards(self.locals)

    def _on_rollout_end(self) -> None:
        self._choose_critic()  # A schedule may have changed gamma.
        self._paths = self._recording.recorder.take()
        for path in self._paths:
            for key in ("observations", "final_observation"):
                path[key] = self._as_the_baseline_expects(path[key])
        self._fill_buffer(self._recording.rewards(self.model.rollout_buffer))

    def on_rollout_end(self) -> None:
        super().on_rollout_end()
        if self._is_last:
            self._after_rollout()

    def _after_rollout(self) -> None:
        rewards = self._recording.rewards(self.model.rollout_buffer)
        if not np.array_equal(rewards, self._rewards, equal_nan=True):
            self._fill_buffer(rewards)
        paths, self._paths = self._paths, []
        if isinstance(self.baseline, Critic):
            self._fit_critic(paths)
        else:
            self._fit_to_returns(paths)
        train_once_without_value_loss(self.model)

    def _fill_buffer(self, rewards: Array) -> None:
        model = self.model
        paths = self._paths
        self._rewards = rewards
        for path in paths:
            start, env, *_ = path["grid"]
            path["rewards"] = rewards[start : start + len(path["rewards"]), env]
        add_advantages(paths, self.baseline, model.gamma, model.gae_lambda, lambda_returns=True)

        buffer = model.rollout_buffer
        unit = self._units().reward
        values, valid = to_grid(paths, "values")
        buffer.values[:] = np.where(valid, values, 0) / unit
        buffer.advantages[:] = to_grid(paths, "advantages")[0] / unit
        buffer.returns[:] = buffer.values + buffer.advantages

    def _fit_to_returns(self, paths: list[Path]) -> None:
        recording = self._recording
        recording.unfitted += paths
        if sum(len(path["rewards"]) for path in recording.unfitted) >= _MIN_FIT_ROWS:
            unfitted, recording.unfitted = recording.unfitted, []
            self.baseline.fit(unfitted)

    def _fit_critic(self, paths: list[Path]) -> None:
        if not _scores_single_steps(self.model.policy):
            self.baseline.fit(paths)
            return
        # An action's probability depends on its mask, so the critic remembers the two together.
        remembered = [
            {**path, "actions": {k: path[k] for k in ("actions", "action_masks") if k in path}}
            for path in paths
        ]
        self.baseline.fit(remembered, log_prob=self._log_prob)

    def _log_prob(self, observations: Any, actions: Mapping[str, Array]) -> Any:
        policy = self.model.policy
        tensors = {key: torch.as_tensor(a, device=policy.device) for key, a in actions.items()}
        taken = tensors.pop("actions")
        if taken.ndim > 2:  # The policy's distribution is over flat actions.
            taken = taken.flatten(1)
        with torch.no_grad():
            inputs = policy.obs_to_tensor(self._units().for_model(observations))[0]
            return policy.evaluate_actions(inputs, taken, **tensors)[1]

    def _as_the_baseline_expects(self, observations: Any) -> Any:
        """Undo the move of an image's channels, unless the baseline was made for the moved ones."""
        transposing = unwrap_vec_wrapper(self.training_env, VecTransposeImage)
        if transposing is None or transposing.skip:
            return observations
        if isinstance(self.baseline, Baseline):
            space = core_of(self.baseline).settings["env_spec"]
            moved = describe(self.training_env.observation_space)
            if space is not None and box_shapes(space) == box_shapes(moved):
                return observations
        if isinstance(observations, dict):
            images = transposing.image_space_keys
            return observations | {key: np.moveaxis(observations[key], -3, -1) for key in images}
        return np.moveaxis(observations, -3, -1)


def _scores_single_steps(policy: Any) -> bool:
    """Whether the policy gives the probability of any step. A recurrent one needs its past."""
    try:
        inspect.signature(policy.evaluate_actions).bind("observations", "actions")
    except TypeError:
        return False
    return True
