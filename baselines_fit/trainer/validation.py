"""Fits a run's plan to its environments, and refuses one that cannot be trained."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .. import limits
from ..algorithms import ALGORITHMS
from ..algorithms.base import Algorithm, Plan
from ..envs.actions import actions_for, describe_actions
from ..envs.base import Envs
from ..envs.collector import adapted
from ..envs.making import normalizing_wrapper
from ..envs.masks import MASK_KEY
from ..envs.spaces import Space, box_shapes, width_of
from ..envs.wrappers import action_space_of, is_vector
from ..networks.towers import is_image
from .demonstrations import checked_steps
from .evaluate import require_same_spaces

_ROW_BYTES = 64  # A step has these besides its observation and its action.
_COPIES = 4  # A batch is sampled, stacked, and joined with its next observations.


def validated(plan: Plan[Any], envs: Envs) -> Plan[Any]:
    """Build the models on trial, and return the plan with the settings that apply here."""
    env, algorithm = envs.env, ALGORITHMS[plan.run.algo]
    if not plan.saved:
        _refuse_normalizers(envs)
    _require_privileged_parts(plan.run.privileged, envs.space)
    if plan.trained is not None:
        require_same_spaces(plan.trained, env, "the policy of start_from")
    if is_vector(env):
        plan = _with_vector_sizes(plan, envs.count)
    if plan.run.total_steps is not None:
        iterations = math.ceil(plan.run.total_steps / plan.settings.steps)
        plan = plan.with_run(iterations=iterations)
    plan = algorithm.validated(plan, envs)
    described = describe_actions(action_space_of(env))
    actions = actions_for(described)
    _require_room_for_a_batch(plan, envs.space, actions.width)
    if plan.demonstrations is not None:
        steps = checked_steps(plan.demonstrations, envs.space, described)
        plan = replace(plan, demonstrations=steps)

    has_masks = plan.run.masks and bool(actions.sizes) and envs.has_masks()
    if plan.run.masks and plan.is_chosen("masks") and not has_masks:
        raise ValueError(
            f'masks needs discrete actions, with "{MASK_KEY}" in the info or the observation from '
            "the reset on, or with action_masks, and this environment lacks them"
        )
    plan = plan.with_run(masks=has_masks)
    started(plan, envs, None).collector.masks()
    return plan


def started(plan: Plan[Any], envs: Envs, rng: Any, **process: Any) -> Algorithm[Any]:
    """Return the run's algorithm, with new models or with those of ``start_from``."""
    algorithm = ALGORITHMS[plan.run.algo](plan, envs, rng, **process)
    if plan.trained is not None:
        algorithm.warm_start(plan.trained)
    return algorithm


def validated_alone(plan: Plan[Any]) -> Plan[Any]:
    """Do as `validated` on an environment of its own, before any run has begun."""
    plan.source.try_arguments()
    with plan.source.opened() as env:
        return validated(plan, adapted([env], lambda: 0))


def _require_privileged_parts(keys: Sequence[str], space: Space) -> None:
    parts = list(space.get("dict", ()))
    if keys and not (parts and set(keys) < set(parts)):
        have = f"the parts {parts}" if parts else "no parts"
        raise ValueError(
            f"privileged must name some keys of a Dict observation, and leave the policy at least "
            f"one; got {list(keys)}, and the observations have {have}"
        )


def _refuse_normalizers(envs: Envs) -> None:
    for name in filter(
        None, [normalizing_wrapper(envs.env), *envs.members.map(normalizing_wrapper)]
    ):
        raise ValueError(
            f"the environment is wrapped in {name}, whose statistics keep changing under the "
            "remembered steps, and would be missing from checkpoints, evaluations and exports; "
            "leave it out, since the policy and the critic standardise for themselves"
        )


def _with_vector_sizes(plan: Plan[Any], envs: int) -> Plan[Any]:
    """All the environments of a vector step together, so they must divide a batch."""
    if plan.is_chosen("envs") and plan.settings.envs != envs:
        raise ValueError(f"envs is {plan.settings.envs}, but the vector has {envs} environments")
    in_all = envs * plan.run.workers
    least = 1 if plan.is_chosen("steps") else ALGORITHMS[plan.run.algo].least_vector_steps
    steps = in_all * max(least, math.ceil(plan.settings.steps / in_all))
    return plan.with_settings(envs=envs, steps=steps)


def _require_room_for_a_batch(plan: Plan[Any], observed: Space, action_width: int) -> None:
    """This is the least that one worker needs. Pixels and one-hot columns take a byte each."""
    is_pixels = any(map(is_image, box_shapes(observed))) or not box_shapes(observed)
    row_bytes = width_of(observed) * (1 if is_pixels else 4) + 8 * action_width + _ROW_BYTES
    steps = plan.settings.steps // plan.run.workers
    limits.require_memory(f"a batch of {steps:,} steps", _COPIES * steps * row_bytes, "lower steps")
