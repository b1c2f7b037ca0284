"""Keeps the former paths of modules resolving, since a pickle names the module of each class."""

import sys
from importlib import import_module

# These held a class whose instances users get, or an error that they catch.
# The values are where they are now.
_MOVED = {
    "files": "storage.files",
    "gaussian": "networks.gaussian",
    "regressors.report": "fitting.report",
    "baselines.critic.critic": "critics.critic",
    "baselines.q_critic.critic": "critics.q_critic",
    "paths.recorder": "data.recorder",
    "policy_gradient.policy": "algorithms.policy",
    "policy_gradient.evaluate": "trainer.evaluate",
    "policy_gradient.train": "trainer.train",
    "training.hooks": "runs.hooks",
    "training.loop": "runs.loop",
}


def register_former_paths() -> None:
    for former, current in _MOVED.items():
        sys.modules[f"baselines_fit.{former}"] = import_module(f"baselines_fit.{current}")
