"""Value baselines for policy-gradient reinforcement learning."""

from importlib import import_module
from typing import Any

from .analysis.reader import read_log
from .baselines.conv import GaussianConvBaseline
from .baselines.linear import LinearFeatureBaseline
from .baselines.mlp import GaussianMLPBaseline
from .baselines.value import ValueBaseline
from .baselines.zero import ZeroBaseline
from .critics.critic import Critic
from .critics.q_critic import QCritic
from .data.advantages import add_advantages, gae
from .data.recorder import PathRecorder, to_grid
from .data.returns import add_returns, explained_variance
from .data.rollouts import read_rollouts, write_rollouts
from .errors import NonFiniteError, NonFiniteWarning, WorkerError
from .fitting.report import FitReport
from .fitting.saving import save
from .logs.logger import TabularLogger, logger
from .networks.gaussian import DiagonalGaussian
from .optimizers.adam import AdamOptimizer, FirstOrderOptimizer
from .optimizers.conjugate_gradient import ConjugateGradientOptimizer
from .optimizers.lbfgs import LbfgsOptimizer
from .optimizers.penalty_lbfgs import PenaltyLbfgsOptimizer
from .parallel.launch import run_workers
from .parallel.mpi import MPIGroup
from .regressors.conv import GaussianConvRegressor
from .regressors.mlp import GaussianMLPRegressor
from .runs.checkpoints import Checkpoints
from .runs.hooks import Annealing, Checkpointing, EarlyStopping, Logging, Validation
from .runs.loop import Hook, TrainingLoop
from .stats.moments import update_mean_var_count_from_moments
from .stats.running import RunningMeanStd
from .stats.shared import Normalizer, SharedStats, StaticNormalizer
from .storage.migrations.modules import register_former_paths
from .trainer.estimate import estimate_value
from .trainer.evaluate import evaluate
from .trainer.export import export
from .trainer.loading import load
from .trainer.train import train

__version__ = "0.4.0"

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
    "estimate_value",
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
