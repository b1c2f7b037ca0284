"""The Gaussian MLP regressor."""

import math
from collections.abc import Sequence
from typing import Any

from .. import checks
from ..fitting.options import arguments_of
from ..networks.activations import Nonlinearity
from ..networks.mlp import MLP
from ..networks.network import Shape
from ..optimizers.base import Optimizer
from ..parallel.group import Group
from ..storage.files import PathLike
from .regressor import GaussianRegressor, checked_learner, checked_network


class GaussianMLPRegressor(GaussianRegressor):
    """An MLP that gives the mean of a Gaussian, with a std that is fixed, learned or a network.

    Each fit renormalises, then trains batch by batch inside an optional KL trust region. A batch
    that turns non-finite is rolled back and recorded. The positional arguments are rllab's;
    docs/api.md describes them all.
    """

    def __init__(
        self,
        input_shape: Sequence[int] | int,
        output_dim: int,
        mean_network: Any = None,
        hidden_sizes: Sequence[int] = (32, 32),
        hidden_nonlinearity: Nonlinearity = "relu",
        optimizer: Optimizer | None = None,
        use_trust_region: bool = True,
        step_size: float = 0.01,
        learn_std: bool = True,
        init_std: float = 1.0,
        adaptive_std: bool = False,
        std_share_network: bool = False,
        std_hidden_sizes: Sequence[int] = (32, 32),
        std_nonlinearity: Nonlinearity | None = None,
        normalize_inputs: bool = True,
        normalize_outputs: bool = True,
        name: str | None = None,
        batchsize: int | None = None,
        subsample_factor: float = 1.0,
        *,
        seed: int | None = None,
        dtype: Any = "float32",
        engine: str = "auto",
        threads: int | None = None,
        group: Group | None = None,
        logger: Any = None,
        error_file: PathLike | None = None,
        on_nonfinite: str = "rollback",
        clip_inputs: float | None = None,
        preserve_outputs: bool = False,
    ) -> None:
        arguments = arguments_of(locals())
        shape = checks.shape("input_shape", input_shape)
        super().__init__(
            checked_learner(arguments, checked_network(arguments, shape, _maker(shape))),
            shape,
            arguments,
        )


def _maker(shape: Shape) -> Any:
    return lambda hidden, activation, outputs: MLP((math.prod(shape), *hidden, outputs), activation)
