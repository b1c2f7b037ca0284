"""What the MLP and the convolutional regressor share."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from ..checks import Array
from ..compiling import symbolic
from ..engines.graph.mirror import Mirror
from ..errors import NonFiniteWarning, warn
from ..fitting.core import Core
from ..fitting.fit import Fit
from ..fitting.model import Model
from ..fitting.options import checked_options
from ..fitting.report import FitReport
from ..networks.gaussian import DiagonalGaussian
from ..networks.layers import Shape
from ..optimizers.base import Optimizer
from ..parallel.group import together
from ..stats.normalization import Normalization, constants_of
from .gaussian_learner import GaussianLearner
from .rows import checked_batch, input_matrix, regression_template, target_matrix


class GaussianRegressor(Model):
    """A network that gives a Gaussian for each row, fitted by maximum likelihood."""

    __slots__ = ("_mirrors",)

    _core: Core[GaussianLearner]

    def __init__(
        self, learner: GaussianLearner, shape: Shape, arguments: Mapping[str, Any]
    ) -> None:
        self._mirrors: dict[str, Mirror] = {}
        template = regression_template(learner.network.inputs, learner.network.outputs)
        resolved = {"input_shape": shape, "dtype": learner.dtype, "optimizer": learner.optimizer}
        super().__init__(learner, template, checked_options(arguments), {**arguments, **resolved})

    def fit(self, xs: Any, ys: Any, log: bool = True, *, weights: Any = None) -> FitReport:
        """Renormalise, train, and return a `FitReport`. If it raises, the model is as it was.

        ``xs`` has the shape (N, *input_shape), and ``ys`` (N, output_dim), or (N,) for one output.
        A row of weight 2 counts as two rows. With ``log``, the report's figures go to the logger.
        """
        fit = Fit(self._core)
        outputs = self._core.learner.network.outputs
        batch = together(fit.group, lambda: checked_batch(xs, ys, weights, self._shape, outputs))
        with fit.on(batch):
            fitted = fit.run(fit.state, fit.good)
        return fit.finish(fitted, {} if log else None)

    def predict(self, xs: Any) -> Array:
        """Return each row's mean, of shape (N, output_dim), in float64.

        A row that is not finite gets NaN, with a warning.
        """
        return self._core.predict(input_matrix(xs, self._shape), warn_of="xs").outputs

    def predict_distribution(self, xs: Any) -> DiagonalGaussian:
        """Return each row's Gaussian, in the targets' units."""
        prediction = self._core.predict(input_matrix(xs, self._shape), True, warn_of="xs")
        return DiagonalGaussian(*map(np.array, np.hsplit(prediction.outputs, 2)))

    def sample_predict(self, xs: Any) -> Array:
        """Return one draw for each row, from the model's own random generator."""
        return self.predict_distribution(xs).sample(self._core.rng)

    def predict_log_likelihood(self, xs: Any, ys: Any) -> Array:
        """Return each row's log density, of shape (N,). It is NaN where xs or ys is not finite."""
        xs = input_matrix(xs, self._shape)
        ys = target_matrix(ys, len(xs), self._core.learner.network.outputs)
        outputs, bad_rows = self._core.predict(xs, True, warn_of="xs")
        density = DiagonalGaussian(*np.hsplit(outputs, 2)).log_likelihood(ys)
        finite = np.isfinite(ys).all(axis=1)
        if not (bad_rows or finite.all()):
            warn(f"ys is not finite in row {finite.argmin()}; such rows get NaN", NonFiniteWarning)
        return np.where(finite, density, np.nan)

    def log_likelihood_sym(self, x_var: Any, y_var: Any) -> Any:
        """Return `predict_log_likelihood` as a graph of two PyTensor or Theano-PyMC variables.

        The graph reads shared variables, so it follows later fits.
        """
        library = symbolic.owner_of(x_var)
        if library is None or symbolic.owner_of(y_var) != library:
            raise TypeError(
                "x_var and y_var must be variables of PyTensor, or both of Theano-PyMC, "
                f"got {type(x_var).__name__} and {type(y_var).__name__}"
            )
        core = self._core
        if library not in self._mirrors:
            state = core.state
            mirror = Mirror(library, core.learner.network, state["params"], constants_of(state))
            core.followers.append(lambda new: mirror.follow(new["params"], constants_of(new)))
            self._mirrors[library] = mirror
        return self._mirrors[library].log_likelihood(x_var, y_var, core.learner.clip_inputs)

    @property
    def normalization(self) -> Normalization:
        """Copies of x_mean, x_std, y_mean and y_std, each with a leading axis of 1."""
        constants = constants_of(self._core.state)
        return Normalization(
            x_mean=constants.x_mean.reshape(1, *self._shape).copy(),
            x_std=constants.x_std.reshape(1, *self._shape).copy(),
            y_mean=constants.y_mean.copy(),
            y_std=constants.y_std.copy(),
        )

    @property
    def optimizer(self) -> Optimizer:
        """The optimiser. Assign another to change it; one of the same kind keeps the state."""
        return self._core.learner.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer) -> None:
        self._core.change_optimizer(optimizer)
        self._core.given_optimizer = optimizer

    @property
    def _shape(self) -> Shape:
        return self._core.settings["input_shape"]
