"""The losses that the fused loops have compiled. A loop calls one by its address.

They work in float64: a KL is a small difference of large terms, and a penalty magnifies its error.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ...checks import Array
from ...compiling.jit import routine
from ...networks.layers import Dense
from ...networks.mixed import Mixed
from ..base import Engine
from ..losses import Loss, NegativeLogLikelihood, Surrogate
from ..soft_value import SoftValue
from .allocator import aligned_zeros
from .categorical import categorical_surrogate
from .gaussian import gaussian_likelihood, gaussian_surrogate
from .kernels import LossOperands
from .outputs import loss_signature
from .pathwise import pathwise_gradient, room_for


class CompiledLoss(NamedTuple):
    """A function with the `loss_signature`, and all that it reads."""

    function: Callable[..., None]
    columns: Mapping[str, str]  # For each of the `Targets` that it needs, the batch's column.
    numbers: Sequence[float]
    # A loss that goes through other networks has their plan, their packed parameters, and room.
    plan: Array = np.zeros(0, np.int64)
    constants: Array = np.zeros(0)
    room: int = 0
    is_only_gradient: bool = False  # Whether it leaves out the loss's own value.

    def operands(self, dtype: np.dtype) -> LossOperands:
        """Return the loss for one thread, which needs room of its own."""
        return LossOperands(
            address=_address(self.function, dtype),
            numbers=np.array(self.numbers, np.float64),
            plan=self.plan,
            constants=self.constants.astype(dtype, copy=False),
            room=aligned_zeros(self.room, dtype),
        )


@cache
def _address(function: Callable[..., None], dtype: np.dtype) -> int:
    return routine(function, loss_signature(dtype)).address


def compiled_loss(loss: Loss, engine: Engine) -> CompiledLoss | None:
    """Return the loss as this fused engine's loops take it, or None if they do not have it."""
    make = _BY_CLASS.get(type(loss))
    return None if make is None else make(loss, engine)


def _likelihood(loss: NegativeLogLikelihood, engine: Engine) -> CompiledLoss | None:
    if engine.network.std_kind == "none":
        return None
    return CompiledLoss(gaussian_likelihood, {"y": "targets"}, [loss.kl_penalty])


def _surrogate(loss: Surrogate, engine: Engine) -> CompiledLoss | None:
    if isinstance(loss.distribution, Mixed):
        return None
    function = categorical_surrogate if engine.network.std_kind == "none" else gaussian_surrogate
    columns = {"y": "actions", "advantages": "advantages", "old_outputs": "old_outputs"}
    return CompiledLoss(function, columns, [loss.kl_penalty, loss.clip, loss.entropy])


def _soft_value(loss: SoftValue, actor: Any) -> CompiledLoss | None:
    """It needs MLPs, and critics that read the actor's inputs and have a hidden layer."""
    critic: Any = loss.value.engine
    first, *others = critic.network.mean
    is_alike = type(critic) is type(actor) and critic.dtype == actor.dtype
    if actor.layout.stem or actor.network.std_kind != "shared" or loss.observed != "inputs":
        return None
    if not (is_alike and isinstance(first, Dense) and others):
        return None

    actions = actor.network.outputs
    shapes = critic.network.inputs, critic.network.outputs, np.shape(loss.value.action_scale)
    if shapes != (actor.network.inputs + actions, 1, (actions,)):  # The kernels check no bounds.
        raise ValueError(f"the critics' inputs, outputs and scale do not fit the policy: {shapes}")
    layout, value, twins = critic.layout, loss.value, len(loss.value.params)
    packed = aligned_zeros(twins * layout.packed_size, actor.dtype)
    np.concatenate([critic.pack(own, with_transposes=True) for own in value.params], out=packed)
    return CompiledLoss(
        pathwise_gradient,
        columns={"y": "noise"},
        numbers=[value.pessimism, loss.alpha, twins, layout.packed_size, *value.action_scale],
        plan=layout.plan,
        constants=packed,
        room=layout.header.workspace + room_for(actions),
        is_only_gradient=True,
    )


_BY_CLASS: dict[type[Loss], Callable[[Any, Engine], CompiledLoss | None]] = {
    NegativeLogLikelihood: _likelihood,
    Surrogate: _surrogate,
    SoftValue: _soft_value,
}
