"""Value baselines for policy-gradient reinforcement learning."""

from .baselines.linear import LinearFeatureBaseline
from .baselines.mlp import GaussianMLPBaseline
from .baselines.value import ValueBaseline
from .baselines.zero import ZeroBaseline
from .errors import NonFiniteError, NonFiniteWarning, WorkerError
from .gaussian import DiagonalGaussian
from .logs.logger import TabularLogger, logger
from .optimizers.adam import AdamOptimizer, FirstOrderOptimizer
from .optimizers.conjugate_gradient import ConjugateGradientOptimizer
from .optimizers.lbfgs import LbfgsOptimizer
from .optimizers.penalty_lbfgs import PenaltyLbfgsOptimizer
from .parallel.launch import run_workers
from .parallel.mpi import MPIGroup
from .paths.advantages import add_advantages, gae
from .paths.returns import add_returns, explained_variance
from .paths.rollouts import read_rollouts, write_rollouts
from .regressors.mlp import GaussianMLPRegressor
from .regressors.report import FitReport
from .saving import load, save
from .stats.moments import update_mean_var_count_from_moments
from .stats.running import RunningMeanStd
from .stats.shared import Normalizer, SharedStats, StaticNormalizer

__version__ = "0.1.0"

__all__ = [
    "AdamOptimizer",
    "ConjugateGradientOptimizer",
    "DiagonalGaussian",
    "FirstOrderOptimizer",
    "FitReport",
    "GaussianMLPBaseline",
    "GaussianMLPRegressor",
    "LbfgsOptimizer",
    "LinearFeatureBaseline",
    "MPIGroup",
    "NonFiniteError",
    "NonFiniteWarning",
    "Normalizer",
    "PenaltyLbfgsOptimizer",
    "RunningMeanStd",
    "SharedStats",
    "StaticNormalizer",
    "TabularLogger",
    "ValueBaseline",
    "WorkerError",
    "ZeroBaseline",
    "add_advantages",
    "add_returns",
    "explained_variance",
    "gae",
    "load",
    "logger",
    "read_rollouts",
    "run_workers",
    "save",
    "update_mean_var_count_from_moments",
    "write_rollouts",
]
