"""The heads as graphs. Each gives one value per row, from outputs that are (mean, log std)."""

from collections.abc import Sequence
from typing import Any

from ...networks.gaussian import KL_EPSILON, divergence, log_density
from ...symbolic import Library
from ..base import Head


def _log_softmax(tensor: Any, logits: Any) -> Any:
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - tensor.log(tensor.exp(shifted).sum(axis=1, keepdims=True))


def _log_probability(tensor: Any, head: Head, outputs: Sequence[Any], y: Any) -> Any:
    if head == Head.CATEGORICAL_SURROGATE:
        return (y * _log_softmax(tensor, outputs[0])).sum(axis=1)
    return log_density(y, outputs[0], outputs[1], tensor).sum(axis=1)


def loss(
    tensor: Any, head: Head, outputs: Sequence[Any], y: Any, advantages: Any, old: Sequence[Any]
) -> Any:
    log_p = _log_probability(tensor, head, outputs, y)
    if head == Head.LIKELIHOOD:
        return -log_p
    return -advantages * tensor.exp(log_p - _log_probability(tensor, head, old, y))


def kl(tensor: Any, head: Head, outputs: Sequence[Any], old: Sequence[Any]) -> Any:
    if head == Head.CATEGORICAL_SURROGATE:
        log_p, old_log_p = _log_softmax(tensor, outputs[0]), _log_softmax(tensor, old[0])
        return (tensor.exp(old_log_p) * (old_log_p - log_p)).sum(axis=1)
    return divergence(old[0], old[1], outputs[0], outputs[1], KL_EPSILON, tensor).sum(axis=1)


def local_kl(library: Library, head: Head, outputs: Sequence[Any]) -> Any:
    """The exact KL from the outputs held fixed. Its Hessian is the Fisher matrix."""
    held = [library.module.gradient.disconnected_grad(output) for output in outputs]
    if head == Head.CATEGORICAL_SURROGATE:
        return kl(library.tensor, head, outputs, held)
    return divergence(held[0], held[1], outputs[0], outputs[1], 0.0, library.tensor).sum(axis=1)
