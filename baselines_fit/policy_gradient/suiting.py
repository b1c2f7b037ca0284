"""Suits a run's settings to its environment, and refuses one that cannot be trained."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .. import limits
from ..baselines.names import BASELINES
from ..fitting.model import core_of
from ..networks.towers import is_image
from ..paths.spaces import box_shapes, describe, width_of
from ..paths.wrappers import action_space_of, is_vector, own_action_space
from .actions import describe_actions, is_wide, open_parts
from .evaluate import require_same_spaces
from .models import Recipe, models_for
from .sampler import Sampler
from .vectors import VectorSampler

_LEAST_VECTOR_STEPS = 16  # By default, each environment of a vector takes at least so many.
_ROW_BYTES = 64  # A step has these besides its observation and its action.
_COPIES = 4  # A batch is sampled, stacked, and joined with its next observations.


def trainable_settings(recipe: Recipe, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a run's settings as it will record them, or raise if it could not be trained."""
    recipe.source.try_arguments()
    with recipe.source.opened() as env:
        return suited(recipe, settings, env, sampler_for([env], np.random.default_rng(0)))


def sampler_for(envs: list[Any], rng: np.random.Generator) -> Sampler | VectorSampler:
    return VectorSampler(envs[0], rng) if is_vector(envs[0]) else Sampler(envs, rng)


def suited(
    recipe: Recipe, settings: Mapping[str, Any], env: Any, sampler: Sampler | VectorSampler
) -> dict[str, Any]:
    """Build the models on trial, and return the settings that apply to this environment."""
    if settings["algo"] == "sac":
        _require_suited_to_sac(env, settings)
    if recipe.trained is not None:
        require_same_spaces(recipe.trained, env, "the policy of start_from")
    if is_vector(env):
        settings = _with_vector_sizes(settings, env.num_envs, recipe.chosen)
    _check_sizes(settings)

    actions = describe_actions(own_action_space(env))
    _require_room_for_a_batch(settings, env, actions)
    has_masks = "choices" in actions and sampler.has_masks
    if settings["masks"] and "masks" in recipe.chosen and not has_masks:
        raise ValueError(
            'masks needs discrete actions, with info["action_mask"] from the reset on or a method '
            "action_masks(), and this environment lacks them"
        )
    has_images = any(map(is_image, box_shapes(describe(env))))
    settings = {
        **settings,
        "masks": settings["masks"] and has_masks,
        "convolutions": settings["convolutions"] and has_images,
        "wide_actions": settings["wide_actions"] and is_wide(actions),
    }
    space = action_space_of(env)
    is_open = settings["wide_actions"] and open_parts(space.low, space.high).any()
    if is_open and "init_std" not in recipe.chosen:
        raise ValueError(
            f"the actions {space} lack a bound, so their scale is unknown; give the space finite "
            "bounds, or set init_std (--init-std) to the size of a typical action"
        )
    if "choices" in actions and "init_std" in recipe.chosen:
        raise ValueError(f"init_std needs actions in a Box, got {own_action_space(env)}")

    sampler.policy, _ = models_for(recipe, settings, env, [0, 0])
    sampler.masks()
    if "choices" in actions:
        return {**settings, "init_std": None}
    if settings["init_std"] == "auto":
        return {**settings, "init_std": core_of(sampler.policy).settings["init_std"]}
    return dict(settings)


def _with_vector_sizes(
    settings: Mapping[str, Any], envs: int, chosen: frozenset[str]
) -> dict[str, Any]:
    """All the environments of a vector step together, so they must divide a batch."""
    if "envs" in chosen and settings["envs"] != envs:
        raise ValueError(f"envs is {settings['envs']}, but the vector has {envs} environments")
    in_all = envs * settings["workers"]
    least = 1 if "steps" in chosen or settings["algo"] == "sac" else _LEAST_VECTOR_STEPS
    steps = in_all * max(least, math.ceil(settings["steps"] / in_all))
    total = settings["total_steps"]
    iterations = settings["iterations"] if total is None else math.ceil(total / steps)
    return {**settings, "envs": envs, "steps": steps, "iterations": iterations}


def _check_sizes(settings: Mapping[str, Any]) -> None:
    steps, minibatch = settings["steps"], settings["minibatch"]
    if isinstance(minibatch, int) and minibatch > steps:
        raise ValueError(f"minibatch is {minibatch}, but a batch has only {steps} steps")


def _require_room_for_a_batch(settings: Mapping[str, Any], env: Any, actions: Any) -> None:
    """This is the least that one worker needs. Pixels and one-hot columns take a byte each."""
    observed = describe(env)
    is_pixels = any(map(is_image, box_shapes(observed))) or not box_shapes(observed)
    action_width = np.sum(actions["choices"]) if "choices" in actions else np.size(actions["low"])
    row_bytes = width_of(observed) * (1 if is_pixels else 4) + 8 * int(action_width) + _ROW_BYTES
    steps = settings["steps"] // settings["workers"]
    needed = _COPIES * steps * row_bytes
    limits.require_memory(f"a batch of {steps:,} steps", needed, "lower steps")


def _require_suited_to_sac(env: Any, settings: Mapping[str, Any]) -> None:
    space = action_space_of(env)
    if "low" not in describe_actions(space):
        problem = f"needs actions in a Box, got {space}"
    elif open_parts(space.low, space.high).any():
        problem = f"needs finite bounds on every action, got {space}"
    elif images := list(filter(is_image, box_shapes(describe(env)))):
        problem = f"cannot learn from images, got observations of shape {tuple(images[0])}"
    elif settings["baseline"] in BASELINES.keys() - {"critic"}:
        problem = f"has its own critic, and cannot use the baseline {settings['baseline']!r}"
    else:
        return
    raise ValueError(f'SAC {problem}; use PPO (algo="ppo", or --algo ppo)')
