"""The graph engine. Parameters and rows are inputs of its functions, so nothing recompiles."""

from functools import cached_property
from typing import Any

import numpy as np

from ...checks import Array
from ...compiling import symbolic
from ...data.batch import Batch
from ...networks.layers import UsersNetwork
from ...networks.network import Network
from ...parallel.blas import one_blas_thread
from ...stats.normalization import Normalization
from ..base import Engine, Gradients, Prediction, Predictor
from ..inputs import Inputs
from .evaluation import Program, compile_graph
from .layers import network_graph

# A chunk of rows makes about this many activations. The backward pass holds a few times that.
_CHUNK_VALUES = 2**19
_MAX_CHUNK_ROWS = 4096


class GraphEngine(Engine):
    """An engine for any network. It runs on one thread, so it ignores ``threads``."""

    def __init__(self, network: Network, dtype: str, library: str) -> None:
        super().__init__(network, dtype)
        self.library = symbolic.load(library)
        values_per_row = network.inputs + sum(layer.outputs for layer in network.mean + network.std)
        values_per_row += sum(shape[-1] for shape in network.shapes if len(shape) == 1)
        self.chunk_rows = min(max(1, _CHUNK_VALUES // values_per_row), _MAX_CHUNK_ROWS)
        self._x = self.library.variable(dtype, 2)
        self._params = [self.library.variable(dtype, len(shape)) for shape in network.shapes]
        self._trainable = self._params if network.learn_std else self._params[: network.mean_arrays]
        if isinstance(network.mean[0], UsersNetwork):
            self._check_width()
        outputs = network_graph(network, self._x, self._params, self.library.tensor)
        self._outputs = self.library.tensor.cast(outputs, dtype)
        self._given = self.library.variable(dtype, 2)  # These are the outputs' gradients.

    def forward(self, params: Array, inputs: Inputs) -> tuple[Array, Any]:
        arrays = self.network.split(np.array(params, self.dtype))  # A tape must not follow them.
        arguments = (*arrays, np.array(inputs, self.dtype))
        outputs, finish = self._of_params(*arguments)
        return outputs, (arguments, finish)

    def backward(
        self, tape: Any, output_gradients: Array, *, params: bool = True, inputs: bool = False
    ) -> Gradients:
        arguments, finish = tape
        given = np.asarray(output_gradients, self.dtype)
        return Gradients(
            np.concatenate(finish(given), axis=None) if params else None,
            self._of_inputs(*arguments)[1](given)[0] if inputs else None,
        )

    def fisher_product(self, params: Array, batch: Batch, vector: Array, threads: int) -> Array:
        """It is Jᵀ M J v, where J is the outputs' Jacobian and M their own Fisher matrix."""
        whole = np.pad(vector, (0, self.network.size - len(vector))).astype(self.dtype)
        direction = self.network.split(whole)[: len(self._trainable)]
        total = np.zeros(len(vector))
        for chunk in batch.chunks(self.chunk_rows):
            outputs, tape = self.forward(params, chunk["inputs"])
            (tangents,) = self._tangents(*tape[0])[1](np.zeros_like(outputs), *direction)
            outputs = self._masked(outputs.astype(np.float64), chunk)
            product = self.network.distribution.fisher_product(outputs, tangents)
            if "weights" in chunk.columns:
                product *= chunk["weights"][:, None]
            total += self.backward(tape, product).params
        return total

    def predictor(
        self, params: Array, constants: Normalization, clip: float | None, threads: int
    ) -> Predictor:
        predict = super().predictor(params, constants, clip, threads)

        def quietly(xs: Array, with_std: bool) -> Prediction:
            with np.errstate(all="ignore"), one_blas_thread():
                return predict(xs, with_std)

        return quietly

    @cached_property
    def _of_params(self) -> Program:
        return self._compile(self._gradient((self._outputs * self._given).sum(), self._trainable))

    @cached_property
    def _of_inputs(self) -> Program:
        return self._compile(self._gradient((self._outputs * self._given).sum(), [self._x]))

    @cached_property
    def _tangents(self) -> Program:
        """The parameters' gradient is Jᵀ g, so its product with v has the gradient J v in g."""
        direction = [param.type() for param in self._trainable]
        gradients = self._gradient((self._outputs * self._given).sum(), self._trainable)
        product = sum((each * v).sum() for each, v in zip(gradients, direction, strict=True))
        return self._compile(self._gradient(product, [self._given]), *direction)

    def _gradient(self, cost: Any, variables: list[Any]) -> list[Any]:
        return self.library.module.grad(cost, variables, disconnected_inputs="ignore")

    def _compile(self, results: list[Any], *more_inputs: Any) -> Program:
        late_inputs = [self._given, *more_inputs]
        outputs = [self._outputs, *results]
        return compile_graph(self.library, [*self._params, self._x], late_inputs, outputs)

    def _check_width(self) -> None:
        """Run a user's network on two rows, since its graph does not tell its width."""
        network = self.network
        alone = Network(network.inputs, network.outputs, network.mean)
        mean = network_graph(alone, self._x, self._params, self.library.tensor)
        program = compile_graph(self.library, [*self._params, self._x], [], [mean])
        params = network.split(np.zeros(network.size, self.dtype))
        with np.errstate(all="ignore"):
            shape = program(*params, np.zeros((2, network.inputs), self.dtype))[0].shape
        if shape != (2, network.outputs):
            raise ValueError(
                f"mean_network.build must give shape (N, {network.outputs}), "
                f"got {shape} for two rows"
            )
