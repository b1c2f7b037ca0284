"""Writes a policy as an ONNX model, from raw observations to the most likely actions."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ..algorithms.policy import Policy, require_policy
from ..checks import Array
from ..envs.spaces import Space, width_of
from ..fitting.model import core_of
from ..networks.categorical import MASKED
from ..networks.convolution import Convolution, Image
from ..networks.layers import RMS_EPSILON, Branches, Dense, Layer, RMSNorm, Tower
from ..optimizers.context import State
from ..storage.atomic import atomic_write
from ..storage.files import PathLike, as_path

# These are old enough for any runtime that is still maintained.
_OPSET = 17
_IR_VERSION = 8
_BATCH = "batch"
_MOST_ROUNDING = 1e-4  # In standard deviations: a step of float32 at the mean of an input.


def export(policy: Policy, file: PathLike) -> None:
    """Write the policy as ONNX, with its normalisation and the scaling of its actions inside.

    The input ``observations`` is a batch: float32 for a Box or MultiBinary space, and int64 for a
    discrete one. It is float64 if the policy was trained on numbers that float32 cannot tell apart,
    such as Unix times. A Dict or Tuple space has an input for each part, as ``observations/goal``.
    A policy that was trained with action masks also has the boolean input ``mask``.
    The output ``actions`` is what `Policy.act` gives for that batch. A Dict or Tuple of actions
    has an output for each part, as ``actions/power``. This needs the extra "onnx".
    """
    require_policy(policy)
    path = as_path("file", file)
    graph = _Graph()
    core = core_of(policy)
    state = core.state

    parts = list(_flat_parts(graph, core.learner.space, "observations", _too_fine(state)))
    # An input's mean may be far larger than its spread, so it is taken away in float64.
    x = graph.add("Concat", *parts, axis=1)
    x = graph.add("Div", graph.add("Sub", x, state["x_mean"]), state["x_std"])
    x = graph.add("Cast", x, to=graph.type_of("float32"))
    x = graph.add("Clip", x, np.float32(-state["x_clip"]), np.float32(state["x_clip"]))

    network = core.learner.network
    x = _tower(graph, network.mean, x, iter(network.split(state["params"])))
    actions = policy.actions
    if policy.takes_masks:
        allowed = graph.input("mask", "bool", [sum(actions.sizes)])
        logits = graph.add("Gather", x, np.arange(actions.numbers, actions.width), axis=1)
        logits = graph.add("Where", allowed, logits, np.float32(MASKED))
        if actions.numbers:
            numbers = graph.add("Gather", x, np.arange(actions.numbers), axis=1)
            logits = graph.add("Concat", numbers, logits, axis=1)
        x = logits
    actions.exported(graph, core.learner.distribution.exported(graph, x), "actions")
    with atomic_write(path) as stream:
        stream.write(graph.model())


class _Graph:
    """An ONNX graph that is being built. A value is known by its name."""

    def __init__(self) -> None:
        try:
            import onnx
        except ImportError:
            raise ValueError(
                'export needs the package onnx: pip install ".[onnx]" in a clone'
            ) from None
        self._onnx = onnx
        self._inputs: list[Any] = []
        self._outputs: list[Any] = []
        self._constants: list[Any] = []
        self._nodes: list[Any] = []

    def type_of(self, dtype: str) -> int:
        return self._onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def input(self, name: str, dtype: str, shape: Any) -> str:
        self._inputs.append(self._batch_of(name, dtype, shape))
        return name

    def add(self, operator: str, *operands: Any, **attributes: Any) -> str:
        """Add a node, and return its result. An operand is a value's name, or an array."""
        names = [each if isinstance(each, str) else self._constant(each) for each in operands]
        result = f"{operator}{len(self._nodes)}"
        self._nodes.append(self._onnx.helper.make_node(operator, names, [result], **attributes))
        return result

    def output(self, rows: str, name: str, dtype: str, shape: Any) -> None:
        shaped = self.add("Reshape", rows, np.array([-1, *shape]))
        cast = self.add("Cast", shaped, to=self.type_of(dtype))
        self._nodes.append(self._onnx.helper.make_node("Identity", [cast], [name]))
        self._outputs.append(self._batch_of(name, dtype, shape))

    def model(self) -> bytes:
        """Return the file's contents."""
        helper = self._onnx.helper
        values = self._inputs, self._outputs, self._constants
        graph = helper.make_graph(self._nodes, "policy", *values)
        model = helper.make_model(
            graph,
            producer_name="baselines-fit",
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
        )
        return model.SerializeToString()

    def _batch_of(self, name: str, dtype: str, shape: Any) -> Any:
        return self._onnx.helper.make_tensor_value_info(name, self.type_of(dtype), [_BATCH, *shape])

    def _constant(self, array: Any) -> str:
        name = f"constant{len(self._constants)}"
        self._constants.append(self._onnx.numpy_helper.from_array(np.asarray(array), name))
        return name


def _too_fine(state: State) -> Array:
    """Whether each input would lose what the policy reads in it, if it were rounded to float32."""
    rounding = np.finfo(np.float32).eps
    was_finer = state["x_rounding"] < rounding
    return was_finer & (rounding * np.abs(state["x_mean"][0]) > _MOST_ROUNDING * state["x_std"][0])


def _flat_parts(graph: _Graph, space: Space, name: str, too_fine: Array) -> Iterator[str]:
    """Add the space's inputs, and yield each as float64 rows, in the order of `spaces.flatten`."""
    if "box" in space:
        given = graph.input(name, "float64" if too_fine.any() else "float32", space["box"])
        yield graph.add("Cast", graph.add("Flatten", given, axis=1), to=graph.type_of("float64"))
    elif "discrete" in space:
        given = graph.add("Flatten", graph.input(name, "int64", space.get("shape", ())), axis=1)
        # Each number is repeated for every column of its one-hot block, and compared with that.
        sizes = space["discrete"]
        owners = np.repeat(np.arange(len(sizes)), sizes)
        blocks = [start + np.arange(n) for start, n in zip(space["start"], sizes, strict=True)]
        repeated = graph.add("Gather", given, owners, axis=1)
        matches = graph.add("Equal", repeated, np.concatenate(blocks))
        yield graph.add("Cast", matches, to=graph.type_of("float64"))
    else:
        parts = space["dict"].items() if "dict" in space else enumerate(space["tuple"])
        for key, part in parts:
            own, too_fine = np.split(too_fine, [width_of(part)])
            yield from _flat_parts(graph, part, f"{name}/{key}", own)


def _tower(graph: _Graph, tower: Tower, x: str, arrays: Iterator[Array]) -> str:
    for layer in tower:
        x = _layer(graph, layer, x, [next(arrays) for _ in layer.shapes])
        if layer.activation != "identity":
            x = graph.add(str(layer.activation).title(), x)
    return x


def _layer(graph: _Graph, layer: Layer, x: str, params: list[Array]) -> str:
    """Add one of the layers that a policy can have. Its convolutions have no padding."""
    if isinstance(layer, Branches):
        arrays = iter(params)
        parts = (graph.add("Gather", x, np.arange(s.start, s.stop), axis=1) for s in layer.spans)
        pairs = zip(layer.towers, parts, strict=True)
        return graph.add("Sum", *(_tower(graph, tower, part, arrays) for tower, part in pairs))
    if isinstance(layer, Image):
        return graph.add("Gather", x, layer.grid, axis=1)
    if isinstance(layer, Convolution):
        weights, bias = params
        number, size, stride, _ = layer.filters
        return graph.add("Conv", x, weights.T.reshape(number, -1, *size), bias, strides=stride)
    if isinstance(layer, Dense):
        return graph.add("Gemm", graph.add("Flatten", x, axis=1), *params)
    if isinstance(layer, RMSNorm):
        square = graph.add("ReduceMean", graph.add("Mul", x, x), axes=[1])
        return graph.add(
            "Div", x, graph.add("Sqrt", graph.add("Add", square, np.float32(RMS_EPSILON)))
        )
    raise ValueError(f"a policy with a {type(layer).__name__} layer cannot be exported")
