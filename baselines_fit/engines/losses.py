"""The losses that engines compute. A loss is a frozen value that carries its own settings.

The arithmetic of each is written twice, once in each engine, and the tests compare the two.
Optimisers and learners only hand a loss on. So a new setting needs a field here, which must be a
number, and its arithmetic in the two engines.
"""

import math
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Loss:
    """What is minimised for each row: a subclass's term, plus ``kl_penalty`` × KL(old ‖ new).

    The KL is measured from the block's old outputs, and is 0 for a block that has none.
    """

    kl_penalty: float = 0.0


@dataclass(frozen=True, kw_only=True)
class NegativeLogLikelihood(Loss):
    """-log N(y; mean, std), for a network that gives a Gaussian."""


@dataclass(frozen=True, kw_only=True)
class Surrogate(Loss):
    """A policy's loss: -min(r A, clip(r, 1 - ``clip``, 1 + ``clip``) A) - ``entropy`` × H(p).

    A is the advantage, and r is p(y) / p_old(y). This is PPO's loss (Schulman et al., 2017), and
    without clipping it is TRPO's (Schulman et al., 2015).

    The block must have advantages and old outputs. The distribution p is the network's: a
    Gaussian, or categorical ones, for each of which y is one-hot.
    """

    clip: float = math.inf
    entropy: float = 0.0
