"""The two places where the callback must act that Stable-Baselines3 gives it no call for."""

from collections.abc import Callable
from typing import Any

from stable_baselines3.common.callbacks import BaseCallback, CallbackList


class AfterTheOthers(BaseCallback):
    """Stands last in a run's list of callbacks, since any of those may still change the rewards."""

    def __init__(self, after_step: Callable[[], None], after_rollout: Callable[[], None]) -> None:
        super().__init__()
        self._after_step = after_step
        self._after_rollout = after_rollout
        self._list: Any = None

    def join(self, root: Any) -> bool:
        """Take the last place under the run's outermost callback, and say whether it has places."""
        self.leave()  # A run that raised an error did not end properly.
        if not isinstance(root, CallbackList):
            return False
        self.init_callback(root.model)
        # The list itself is the caller's, so it is replaced and not changed.
        root.callbacks = [*root.callbacks, self]
        self._list = root
        return True

    def leave(self) -> None:
        if self._list is not None:
            self._list.callbacks = [each for each in self._list.callbacks if each is not self]
            self._list = None

    def _on_step(self) -> bool:
        self._after_step()
        return True

    def _on_rollout_end(self) -> None:
        self._after_rollout()


def train_once_without_value_loss(model: Any) -> None:
    """Have the model's next update run with ``vf_coef=0``, and leave the model as it is after that.

    Nothing uses its own values. Their loss would still take most of the norm that the gradient is
    clipped to, and the policy would hardly move.
    """
    if not hasattr(model, "vf_coef"):
        return
    own_train = vars(model).get("train")
    train = model.train

    def train_once(*args: Any, **kwargs: Any) -> Any:
        del model.train
        if own_train is not None:
            model.train = own_train
        vf_coef, model.vf_coef = model.vf_coef, 0.0
        try:
            return train(*args, **kwargs)
        finally:
            model.vf_coef = vf_coef

    model.train = train_once
