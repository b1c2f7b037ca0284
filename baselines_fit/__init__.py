"""Value baselines for policy-gradient reinforcement learning."""

from importlib import import_module
from typing import Any

from .analysis.reader import read_log
from .baselines.conv import GaussianConvBaseline
from .baselines.critic.critic import Critic
from .baselines.linear import LinearFeatureBaseline
from .baselines.mlp import GaussianMLPBaseline
from .baselines.q_critic.critic import QCritic
from .baselines.value import ValueBaseline
from .baselines.zero import ZeroBaseline
from .errors import NonFiniteError, NonFiniteWarning, WorkerError
from .fitting.report import FitReport
from .fitting.saving import save
from .logs.logger import TabularLogger, logger
from .moved import register_former_paths
from .networks.gaussian import DiagonalGaussian
from .optimizers.adam import AdamOptimizer, FirstOrderOptimizer
from .optimizers.conjugate_gradient import ConjugateGradientOptimizer
from .optimizers.lbfgs import LbfgsOptimizer
from .optimizers.penalty_lbfgs import PenaltyLbfgsOptimizer
from .parallel.launch import run_workers
from .parallel.mpi import MPIGroup
from .paths.advantages import add_advantages, gae
from .paths.grid import to_grid
from .paths.recorder import PathRecorder
from .paths.returns import add_returns, explained_variance
from .paths.rollouts import read_rollouts, write_rollouts
from .policy_gradient.evaluate import evaluate
from .policy_gradient.export import export
from .policy_gradient.loading import load
from .policy_gradient.train import train
from .regressors.conv import GaussianConvRegressor
from .regressors.mlp import GaussianMLPRegressor
from .stats.moments import update_mean_var_count_from_moments
from .stats.running import RunningMeanStd
from .stats.shared import Normalizer, SharedStats, StaticNormalizer
from .training.checkpoints import Checkpoints
from .training.hooks import Annealing, Checkpointing, EarlyStopping, Logging, Validation
from .training.loop import Hook, TrainingLoop

__version__ = "0.1.0"

register_former_paths()


def __getattr__(name: str) -> Any:
    # On first use, because it imports Stable-Baselines3 and with it PyTorch.
    if name in ("sb3", "BaselineCallback"):
        module = import_module(".sb3", __name__)
        return module if name == "sb3" else module.BaselineCallback
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "AdamOptimizer",
    "Annealing",
    "Checkpointing",
    "Checkpoints",
    "ConjugateGradientOptimizer",
    "Critic",
    "DiagonalGaussian",
    "EarlyStopping",
    "FirstOrderOptimizer",
    "FitReport",
    "GaussianConvBaseline",
    "GaussianConvRegressor",
    "GaussianMLPBaseline",
    "GaussianMLPRegressor",
    "Hook",
    "LbfgsOptimizer",
    "LinearFeatureBaseline",
    "Logging",
    "MPIGroup",
    "NonFiniteError",
    "NonFiniteWarning",
    "Normalizer",
    "PathRecorder",
    "PenaltyLbfgsOptimizer",
    "QCritic",
    "RunningMeanStd",
    "SharedStats",
    "StaticNormalizer",
    "TabularLogger",
    "TrainingLoop",
    "Validation",
    "ValueBaseline",
    "WorkerError",
    "ZeroBaseline",
    "add_advantages",
    "add_returns",
    "evaluate",
    "explained_variance",
    "export",
    "gae",
    "load",
    "logger",
    "read_log",
    "read_rollouts",
    "run_workers",
    "save",
    "to_grid",
    "train",
    "update_mean_var_count_from_moments",
    "write_rollouts",
]
