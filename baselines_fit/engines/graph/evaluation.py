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
from ...compiling.symbolic import Library

Program = Callable[..., tuple[Array, Callable[..., list[Array]]]]

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: reduce(np.add, terms),
    "Mul": lambda *factors: reduce(np.multiply, factors),
    "Second": lambda like, value: np.broadcast_arrays(like, value)[1],
    "Clip": np.clip,
    "Cast": np.asarray,
    "Identity": np.asarray,
}


def _adds_rows(node: Any) -> bool:
    """Say whether this is ``x[rows] += y`` on matrices, as in the gradient of taking patches."""
    op = node.op
    if op.set_instead_of_inc or getattr(op, "ignore_duplicates", False):
        return False
    indexes_rows_only = len(getattr(op, "idx_list", [0])) == 1
    dimensions = [getattr(variable, "ndim", None) for variable in node.inputs]
    return indexes_rows_only and dimensions == [2, 2, 1] and "int" in node.inputs[2].dtype


def _add_rows(x: Array, y: Array, rows: Array) -> list[Array]:
    """Compute ``x[rows] += y`` as a product with a sparse matrix that has a 1 in each column."""
    from scipy.sparse import csc_array

    ones = np.ones(len(rows), x.dtype)
    column_starts = np.arange(len(rows) + 1)
    scatter = csc_array((ones, rows % len(x), column_starts), shape=(len(x), len(rows)))
    return [x + scatter @ np.broadcast_to(y, (len(rows), x.shape[1]))]


def _operation(node: Any) -> Callable[..., list[Any]]:
    """Return a function from the values of a node's inputs to those of its outputs."""
    op = node.op
    dtype = getattr(node.outputs[0], "dtype", None)
    op_name = type(op).__name__
    scalar_op_name = type(getattr(op, "scalar_op", None)).__name__
    if op_name == "Elemwise" and scalar_op_name in _ELEMENTWISE:
        elementwise = _ELEMENTWISE[scalar_op_name]
        return lambda *inputs: [np.asarray(elementwise(*inputs), dtype)]
    if op_name == "Sum":
        return lambda terms: [np.asarray(terms.sum(op.axis, dtype), dtype)]
    if op_name.startswith("AdvancedIncSubtensor") and _adds_rows(node):
        return _add_rows

    # The library's own implementation serves the rest. Theano passes some their own settings.
    settings = []
    if len(signature(op.perform).parameters) > 3 and hasattr(node, "run_params"):
        settings.append(node.run_params())

    def perform(*inputs: Any) -> list[Any]:
        cells: list[list[Any]] = [[None] for _ in node.outputs]
        op.perform(node, list(inputs), cells, *settings)
        return [cell[0] for cell in cells]

    return perform


def compile_graph(
    library: Library, inputs: Sequence[Any], late_inputs: Sequence[Any], outputs: Sequence[Any]
) -> Program:
    """Return a function that computes in two stages, as a forward and a backward pass do.

    Given the inputs' values, it returns the first output and a function. Given the late inputs'
    values, that returns the other outputs. Nothing is kept between calls, so threads can share it.
    """
    modes = import_module(f"{library.module.__name__}.compile.mode")
    mode = modes.Mode(linker="py", optimizer="fast_compile")
    compiled = library.module.function(
        [*late_inputs, *inputs], list(outputs), mode=mode, on_unused_input="ignore"
    )
    graph = compiled.maker.fgraph
    late = len(late_inputs)
    # The library appends the graph's shared variables to its inputs.
    shared = compiled.input_storage[late + len(inputs) :]

    early_nodes = {graph.outputs[0].owner}
    for node in reversed(graph.toposort()):
        if node in early_nodes:
            early_nodes.update(variable.owner for variable in node.inputs)
    nodes = sorted(graph.toposort(), key=lambda node: node not in early_nodes)
    last_use = {variable: node for node in nodes for variable in node.inputs}
    constants = {
        variable: variable.data
        for variable in (*last_use, *graph.outputs)
        if variable.owner is None and variable not in graph.inputs
    }
    stages: tuple[list[Any], list[Any]] = [], []
    for node in nodes:
        # A value is freed after its last use, unless it is an output.
        to_free = {variable for variable in node.inputs if last_use[variable] is node}
        stages[node not in early_nodes].append((node, _operation(node), to_free - {*graph.outputs}))

    def run(steps: list[Any], values: dict[Any, Any]) -> None:
        for node, operation, to_free in steps:
            results = operation(*(values[variable] for variable in node.inputs))
            values.update(zip(node.outputs, results, strict=True))
            for variable in to_free:
                del values[variable]

    def start(*arguments: Any) -> tuple[Array, Callable[..., list[Array]]]:
        given = (*arguments, *(container.data for container in shared))
        values = constants | dict(zip(graph.inputs[late:], given, strict=True))
        run(stages[0], values)

        def finish(*late_arguments: Any) -> list[Array]:
            own = values | dict(zip(graph.inputs[:late], late_arguments, strict=True))
            run(stages[1], own)
            return [own[variable] for variable in graph.outputs[1:]]

        return values[graph.outputs[0]], finish

    return start
