"""A loss is a frozen value that holds its settings, and a few lines of NumPy under its equation.

`fused/losses.py` lists the classes that also have a compiled form. A change to one of them must be
made there too, and a subclass takes the open path.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass

import numpy as np

from ..checks import Array
from ..data.batch import Batch
from ..networks.gaussian import Gaussian
from ..networks.network import Distribution


@dataclass(frozen=True)
class Loss(ABC):
    """What is minimised for each row. An engine weighs it by the batch's ``weights``, if any.

    Where the batch has ``old_outputs``, the engine adds ``kl_penalty`` × KL(old ‖ new).
    """

    _: KW_ONLY
    kl_penalty: float = 0.0

    @abstractmethod
    def __call__(self, outputs: Array, batch: Batch) -> tuple[Array, Array]:
        """Return each row's loss, and its gradient in the row's outputs."""


@dataclass(frozen=True)
class NegativeLogLikelihood(Loss):
    """-log N(target; mean, std)."""

    def __call__(self, outputs: Array, batch: Batch) -> tuple[Array, Array]:
        targets = batch["targets"]
        log_prob, gradient = Gaussian(targets.shape[1]).log_prob_and_gradient(outputs, targets)
        return -log_prob, -gradient


@dataclass(frozen=True)
class Surrogate(Loss):
    """-min(r A, clip(r, 1 - ``clip``, 1 + ``clip``) A) - ``entropy`` × H(p).

    A is the advantage, and r is p(action) / p_old(action). This is PPO's loss (Schulman et al.,
    2017), and without clipping it is TRPO's (Schulman et al., 2015).
    """

    distribution: Distribution
    clip: float = math.inf
    entropy: float = 0.0

    def __call__(self, outputs: Array, batch: Batch) -> tuple[Array, Array]:
        p = self.distribution
        actions = batch["actions"]
        old_outputs = batch["old_outputs"].astype(outputs.dtype)
        log_prob, log_prob_gradient = p.log_prob_and_gradient(outputs, actions)
        ratio = np.exp(log_prob - p.log_prob(old_outputs, actions))
        gain = ratio * batch["advantages"]
        clipped_gain = np.clip(ratio, 1 - self.clip, 1 + self.clip) * batch["advantages"]
        losses = -np.minimum(gain, clipped_gain) - self.entropy * p.entropy(outputs)
        slope = np.where(clipped_gain < gain, 0, gain)  # The gradient of r is r ∇ log p.
        gradient = -slope[:, None] * log_prob_gradient - self.entropy * p.entropy_gradient(outputs)
        return losses, gradient


@dataclass(frozen=True)
class Imitation(Loss):
    """-log p(action), which is behaviour cloning. A choice may be a mix of one-hot vectors."""

    distribution: Distribution

    def __call__(self, outputs: Array, batch: Batch) -> tuple[Array, Array]:
        log_prob, gradient = self.distribution.log_prob_and_gradient(outputs, batch["actions"])
        return -log_prob, -gradient
