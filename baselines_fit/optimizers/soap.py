"""SOAP (Vyas et al., 2024): Adam in the eigenbases of each dense layer's gradients.

A layer's weights and its biases form one matrix. Each of its two *sides*, the rows and the
columns, has a covariance of the gradient and a basis, and Adam's moments are kept in those bases.
"""

import math
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ..checks import Array
from ..data.batch import Batch
from ..engines.base import Engine
from ..engines.losses import Loss
from ..networks.layers import Dense
from ..networks.network import Network
from ..parallel.blas import one_blas_thread
from .context import Context, State
from .descent import EPSILON, edges_of, step_sizes

BETAS = (0.75, 0.99)
_COVARIANCE_MEMORY = 0.95  # This much is left after each call.
_REFRESH_STEPS = 256
_LONGEST_SIDE = 300  # To rotate a longer one would take longer than to find the gradient.
_RIDGE = 1e-7  # This is a share of a covariance's trace.


def soap_entries(network: Network) -> State:
    """Return SOAP's state for a new network, which has parameters only in dense layers."""
    entries: dict[str, Array] = {
        "moments": np.zeros((2, network.size), np.float32),
        "steps": np.array(0, np.int64),
    }
    for name, _, _, length in _sides(network):
        entries[f"{name}.basis"] = np.eye(length, dtype=np.float32)
        entries[f"{name}.covariance"] = np.zeros((length, length), np.float32)
    return entries


class Pass(NamedTuple):
    steps: int
    rate: float
    damping: float  # This is added to Adam's epsilon, and slows the directions with less gradient.
    rotates: bool = True  # If not it is plain Adam, which needs bases that were never refreshed.


def soap(
    engine: Engine, loss: Loss, state: State, rows: Batch, plan: Pass, context: Context
) -> State:
    """Return the ``params`` and the `soap_entries` after one pass over this rank's rows."""
    from ..engines.fused.rotated import RotatedAdam

    network, group, steps = engine.network, context.group, plan.steps
    shapes = _shapes(network)
    used = state if plan.rotates else {}
    bases = [(used.get(f"{n}.0.basis"), used.get(f"{n}.1.basis")) for n in range(len(shapes))]
    adam = RotatedAdam(shapes, bases, BETAS)
    edges = edges_of(context.counts, group.rank, steps, 0, steps).tolist()
    sizes = np.diff(edges_of(context.counts.sum(keepdims=True), 0, steps, 0, steps))
    done = int(state["steps"])
    schedule = step_sizes(sizes, plan.rate, done + np.arange(steps), BETAS, EPSILON + plan.damping)

    engine = context.watcher(engine) if context.watcher else engine
    params, moments = state["params"].copy(), state["moments"].copy()
    for span, numbers in zip(pairwise(edges), schedule, strict=True):
        gradient = engine.gradient(params, rows.select(slice(*span)), loss, context.threads)
        gradient = group.allreduce(gradient)
        adam.update(params, moments, gradient, numbers)

    moved = {**state, "params": params, "moments": moments, "steps": np.array(done + steps)}
    if not plan.rotates:
        return moved
    with one_blas_thread():
        changes = _covariances(network, moved, gradient / np.float32(sizes[-1]))
        if _period_of(done + steps) != _period_of(done):
            changes |= _refreshed(network, moved | changes)
    if group.size > 1:  # BLAS may give other bits on another machine.
        changes = {name: group.broadcast(array) for name, array in changes.items()}
    return moved | changes


def _period_of(steps: int) -> tuple[int, int]:
    """The bases are refreshed whenever this changes, which is more often at first."""
    return steps // _REFRESH_STEPS, steps.bit_length()


def _covariances(network: Network, state: State, gradient: Array) -> dict[str, Array]:
    matrices, covariances = _matrices(network, gradient), {}
    for name, layer, axis, _ in _sides(network):
        own, earlier = matrices[layer].swapaxes(0, axis), state[f"{name}.covariance"]
        covariances[f"{name}.covariance"] = _COVARIANCE_MEMORY * earlier + own @ own.T
    return covariances


def _refreshed(network: Network, state: State) -> dict[str, Array]:
    """Take a step of the power iteration on each basis, and carry the moments over."""
    changes = {"moments": state["moments"].copy()}
    firsts, seconds = (_matrices(network, moment) for moment in changes["moments"])
    for name, layer, axis, _ in _sides(network):
        basis, covariance = state[f"{name}.basis"], state[f"{name}.covariance"].astype(np.float64)
        if not 0 < (trace := np.trace(covariance)) < math.inf:
            continue
        moved = covariance @ basis / trace + _RIDGE * basis
        strongest = np.argsort(-np.einsum("ij,ij->j", basis, moved))
        changes[f"{name}.basis"] = np.linalg.qr(moved[:, strongest]).Q.astype(np.float32)
        turn = changes[f"{name}.basis"].T @ basis
        first, second = firsts[layer].swapaxes(0, axis), seconds[layer].swapaxes(0, axis)
        first[:], second[:] = turn @ first, np.square(turn) @ second
    return changes


def _shapes(network: Network) -> list[tuple[int, int]]:
    return [(each.inputs + 1, each.outputs) for each in network.mean if isinstance(each, Dense)]


def _matrices(network: Network, flat: Array) -> list[Array]:
    shapes = _shapes(network)
    parts = np.split(flat, np.cumsum(list(map(math.prod, shapes)))[:-1])
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def _sides(network: Network) -> Iterator[tuple[str, int, int, int]]:
    """Yield the name, the layer, the axis and the length of each side that is rotated."""
    for layer, shape in enumerate(_shapes(network)):
        for axis, length in enumerate(shape):
            if length <= _LONGEST_SIDE:
                yield f"{layer}.{axis}", layer, axis, length
