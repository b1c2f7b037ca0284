"""The algorithms of `train`, each in a module of its own, and the policy that they learn."""

from .base import Algorithm
from .learner import LEARNERS
from .ppo import PPO
from .sac import SAC
from .trpo import TRPO
from .vpg import VPG

ALGORITHMS: dict[str, type[Algorithm]] = {
    "ppo": PPO,
    "sac": SAC,
    "trpo": TRPO,
    "vpg": VPG,
}
LEARNERS.update({name: each.learner for name, each in ALGORITHMS.items()})
