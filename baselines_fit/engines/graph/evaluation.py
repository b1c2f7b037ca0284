"""Runs a graph as NumPy calls.

The libraries' compiled back ends take many seconds for each new network, and Theano-PyMC's no
longer builds. Their Python back end starts at once, but runs a few common operations element by
element, fifty times slower. So the library simplifies the graph, and this walks it.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from importlib import import_module
from inspect import signature
from typing import Any

import numpy as np

from ...checks import Array
from ...symbolic import Library

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: reduce(np.add, terms),
    "Mul": lambda *factors: reduce(np.multiply, factors),
    "Second": lambda like, value: np.broadcast_arrays(like, value)[1],
    "Clip": np.clip,
    "Cast": np.asarray,
    "Identity": np.asarray,
}


def _adds_rows(node: Any) -> bool:
    """Whether this is ``x[rows] += y`` on matrices, as in the gradient of taking patches."""
    op, dimensions = node.op, [getattr(variable, "ndim", None) for variable in node.inputs]
    plain = not (op.set_instead_of_inc or getattr(op, "ignore_duplicates", False))
    on_rows = len(getattr(op, "idx_list", [0])) == 1
    return plain and on_rows and dimensions == [2, 2, 1] and "int" in node.inputs[2].dtype


def _add_rows(x: Array, y: Array, rows: Array) -> list[Array]:
    from scipy.sparse import csc_array

    ones, columns = np.ones(len(rows), x.dtype), np.arange(len(rows) + 1)
    scatter = csc_array((ones, rows % len(x), columns), shape=(len(x), len(rows)))
    return [x + scatter @ np.broadcast_to(y, (len(rows), x.shape[1]))]


def _operation(node: Any) -> Callable[..., list[Any]]:
    op, dtype = node.op, getattr(node.outputs[0], "dtype", None)
    kind, scalar = type(op).__name__, type(getattr(op, "scalar_op", None)).__name__
    if kind == "Elemwise" and scalar in _ELEMENTWISE:
        return lambda *inputs: [np.asarray(_ELEMENTWISE[scalar](*inputs), dtype)]
    if kind == "Sum":
        return lambda terms: [np.asarray(terms.sum(op.axis, dtype), dtype)]

    if kind.startswith("AdvancedIncSubtensor") and _adds_rows(node):
        return _add_rows
    # Theano passes some operations their own settings.
    settings = (
        [node.run_params()]
        if len(signature(op.perform).parameters) > 3 and hasattr(node, "run_params")
        else []
    )

    def perform(*inputs: Any) -> list[Any]:
        cells: list[list[Any]] = [[None] for _ in node.outputs]
        op.perform(node, list(inputs), cells, *settings)
        return [cell[0] for cell in cells]

    return perform


def compile_graph(
    library: Library, inputs: Sequence[Any], outputs: Sequence[Any]
) -> Callable[..., list[Array]]:
    """A function of the inputs' values. It keeps nothing between calls, so threads can share it."""
    modes = import_module(f"{library.module.__name__}.compile.mode")
    mode = modes.Mode(linker="py", optimizer="fast_compile")
    compiled = library.module.function(
        list(inputs), list(outputs), mode=mode, on_unused_input="ignore"
    )
    graph, shared = compiled.maker.fgraph, compiled.input_storage[len(inputs) :]
    nodes = graph.toposort()
    last_use = {variable: node for node in nodes for variable in node.inputs}
    constants = {
        v: v.data for v in (*last_use, *graph.outputs) if v.owner is None and v not in graph.inputs
    }
    steps = [
        (node, _operation(node), {v for v in node.inputs if last_use[v] is node} - {*graph.outputs})
        for node in nodes
    ]

    def run(*arguments: Any) -> list[Array]:
        given = (*arguments, *(container.data for container in shared))
        values = constants | dict(zip(graph.inputs, given, strict=True))
        for node, operation, spent in steps:
            results = operation(*(values[variable] for variable in node.inputs))
            values.update(zip(node.outputs, results, strict=True))
            for variable in spent:
                del values[variable]
        return [values[variable] for variable in graph.outputs]

    return run
