"""The critics, which are given rewards and make their own targets."""

from collections.abc import Callable

from ..baselines.baseline import Baseline
from ..baselines.conv import GaussianConvBaseline
from ..baselines.linear import linear_within_limit
from ..baselines.mlp import GaussianMLPBaseline
from ..baselines.value import ValueBaseline
from ..baselines.zero import ZeroBaseline
from .critic import Critic

# These are all the baselines, by the names that the commands and `train` know them under.
BASELINES: dict[str, Callable[..., Baseline]] = {
    "critic": Critic,
    "value": ValueBaseline,
    "mlp": GaussianMLPBaseline,
    "conv": GaussianConvBaseline,
    "linear": linear_within_limit,
    "zero": ZeroBaseline,
}
