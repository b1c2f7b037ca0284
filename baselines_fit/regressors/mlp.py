"""The Gaussian MLP regressor."""

import math
from collections.abc import Sequence
from typing import Any

from .. import checks
from ..fitting.options import arguments_of
from ..networks.layers import Nonlinearity, Shape, Tower, mlp
from ..optimizers.base import Optimizer
from ..parallel.group import Group
from ..storage.files import PathLike
from .arguments import checked_learner, checked_network
from .regressor import GaussianRegressor


class GaussianMLPRegressor(GaussianRegressor):
    """An MLP that gives the mean of a Gaussian, with a std that is fixed, learned or a network.

    Each fit renormalises, and then trains batch by batch inside an optional KL trust region. A
    batch that turns non-finite is rolled back and recorded. The positional arguments are rllab's.

    Args:
        input_shape: The shape of one row.
        output_dim: The number of targets.
        mean_network: An object with ``initial_params(rng)`` and ``build(x, params)``, whose graph
            takes the place of the MLP.
        hidden_sizes: The units of each hidden layer. It may be empty.
        hidden_nonlinearity: "relu", "tanh", "sigmoid", "identity", or a function of a variable.
        optimizer: By default `PenaltyLbfgsOptimizer`, or `LbfgsOptimizer` without a trust region.
        use_trust_region: Whether the mean KL of each batch's step is bounded. One fit inside the
            default bound moves little, so turn it off to fit a fixed data set.
        step_size: That bound.
        learn_std: Whether the std trains.
        init_std: The std at the start, in units of the normalised targets.
        adaptive_std: Whether the std is a network of its own.
        std_share_network: Whether the std is a second head of the mean's network.
        std_hidden_sizes: The hidden layers of the std's own network.
        std_nonlinearity: Its nonlinearity, which by default is the mean's.
        normalize_inputs: Whether each fit standardises the inputs anew.
        normalize_outputs: The same for the targets.
        name: The log's keys begin with this and an underscore.
        batchsize: The rows are shuffled into batches of at most this many. None makes one batch.
        subsample_factor: The share of the rows that a fit draws, with replacement.
        seed: By default one is drawn from NumPy's global generator.
        dtype: "float32" or "float64", for the parameters and the arithmetic.
        engine: "fused", "pytensor" or "theano". "auto" takes the first wherever it can run.
        threads: The fused engine's threads. They never change a result.
        group: The ranks that fit together, from `run_workers` or an `MPIGroup`.
        logger: Anything with ``record_tabular``. By default it is `baselines_fit.logger`.
        error_file: Where failures are recorded. By default it is in the logger's directory.
        on_nonfinite: "rollback" fails a bad row's batch, "drop" leaves the row out, and "raise"
            raises `NonFiniteError`.
        clip_inputs: Normalised inputs are clipped to plus and minus this.
        preserve_outputs: Whether the outer layers are rewritten when the constants change, so
            that the predictions stay put.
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

        def tower(hidden: Shape, activation: Nonlinearity, outputs: int) -> Tower:
            return mlp((math.prod(shape), *hidden, outputs), activation)

        network = checked_network(arguments, shape, tower)
        super().__init__(checked_learner(arguments, network), shape, arguments)
