"""The baselines, by the names that the command line and `train` know them under."""

from collections.abc import Callable

from .baseline import Baseline
from .conv import GaussianConvBaseline
from .critic.critic import Critic
from .linear import linear_within_limit
from .mlp import GaussianMLPBaseline
from .value import ValueBaseline
from .zero import ZeroBaseline

BASELINES: dict[str, Callable[..., Baseline]] = {
    "critic": Critic,
    "value": ValueBaseline,
    "mlp": GaussianMLPBaseline,
    "conv": GaussianConvBaseline,
    "linear": linear_within_limit,
    "zero": ZeroBaseline,
}
