"""Seeds the sources of chance that an environment may use besides its own generator."""

import copy
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np

from .wrappers import layers_of

_SPACES = ("action_space", "observation_space", "single_action_space", "single_observation_space")


def seed_spaces(env: Any, seed: int) -> None:
    """Seed the spaces of the environment and of its wrappers, each with a stream of its own."""
    spaces = (getattr(layer, name, None) for layer in layers_of(env) for name in _SPACES)
    distinct: dict[int, Any] = {id(space): space for space in spaces if hasattr(space, "seed")}
    for number, space in enumerate(distinct.values(), 1):
        space.seed(seed + number * 2**31)


def separate_spaces(env: Any) -> None:
    """Give an environment its own copy of a space that its class holds.

    Otherwise its draws would depend on the other environments, and could not be replayed.
    """
    for layer in layers_of(env):
        for name in _SPACES:
            shared = getattr(type(layer), name, None)
            if hasattr(shared, "seed") and getattr(layer, name) is shared:
                setattr(layer, name, copy.deepcopy(shared))


def seed_member(env: Any, seed: int) -> None:
    """Seed what a vector's reset does not, in the process where this environment lives."""
    seed_spaces(env, seed)
    seed_globals([seed])


def seed_globals(entropy: Sequence[int]) -> None:
    """Seed the global generators of NumPy and of Python."""
    for_numpy, for_python = np.random.SeedSequence(entropy).generate_state(2).tolist()
    np.random.seed(for_numpy)
    random.seed(for_python)


def keeping_torchs_generators() -> AbstractContextManager[Any]:
    """Batched simulators seed and draw from these, so two of them would disturb each other."""
    torch = sys.modules.get("torch")
    if torch is None:
        return nullcontext()
    return torch.random.fork_rng(range(torch.cuda.device_count() * torch.cuda.is_initialized()))


@contextmanager
def seeded_globals(entropy: Sequence[int]) -> Iterator[None]:
    """Seed the global generators, and afterwards give them back to the program as they were."""
    of_numpy, of_python = np.random.get_state(), random.getstate()
    seed_globals(entropy)
    try:
        yield
    finally:
        np.random.set_state(of_numpy)
        random.setstate(of_python)
