"""The losses of a tile's outputs. Each replaces the outputs with its gradient in them.

They work in float64: a KL is a small difference of large terms, and a penalty magnifies its error.
"""

from ...jit import device
from .categorical import categorical_fisher_metric, categorical_loss, mask_logits
from .gaussian import gaussian_fisher_metric, gaussian_loss
from .outputs import LossSettings, Targets, Tile
from .plan import NO_STD
from .vectors import Pointer, at


@device
def loss_and_kl(tile: Tile, targets: Targets, settings: LossSettings) -> tuple[float, float]:
    """Return the tile's sums of the loss and the KL, and leave the gradient in its outputs."""
    _load_weights(tile, targets)
    if tile.header.std == NO_STD:
        mask_logits(tile, targets)
        return categorical_loss(tile, targets, settings)
    return gaussian_loss(tile, targets, settings)


@device
def fisher_metric(tile: Tile, targets: Targets, direction: Pointer) -> None:
    """Replace the outputs with the distribution's Fisher matrix times their tangents.

    The tangents lie at the outputs' place in the next workspace, where `tangents` put them.
    """
    _load_weights(tile, targets)
    tangents = at(tile.out, tile.header.workspace)
    if tile.header.std == NO_STD:
        mask_logits(tile, targets)
        categorical_fisher_metric(tile, tangents)
    else:
        gaussian_fisher_metric(tile, tangents, direction)


@device
def _load_weights(tile: Tile, targets: Targets) -> None:
    for row in range(tile.rows):
        weight = targets.weights[tile.indices[row]] if targets.has_weights else 1.0
        tile.scratch.weight[row] = weight
        tile.scratch.gradient_scale[row] = weight
