"""Builds a run's policy and baseline, and refuses an environment that they do not suit."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ..baselines.critic.critic import Critic
from ..baselines.names import BASELINES
from ..baselines.q_critic.critic import QCritic
from ..fitting.model import core_of
from ..fitting.planning import planning
from ..networks.towers import is_image
from ..paths.spaces import box_shapes, describe
from ..paths.wrappers import action_space_of
from .actions import CategoricalActions, describe_actions, is_wide, open_parts
from .algorithms import POLICY_SETTINGS
from .environments import opened_environments, try_arguments
from .policy import Policy

_CRITIC_SETTINGS = ("discount", "hidden_sizes", "learning_rate", "replay_ratio", "memory")


def trainable_settings(settings: Mapping[str, Any], std_given: bool) -> dict[str, Any]:
    """Return a run's settings as it will record them, or raise if it could not be trained.

    They must name the environment and the baseline.
    """
    try_arguments(settings["env"], settings["env_kwargs"])
    with opened_environments(settings["env"], 1, settings["env_kwargs"]) as (env,):
        return fitted_to(env, settings, BASELINES[settings["baseline"]], std_given)


def fitted_to(
    env: Any, settings: Mapping[str, Any], make_baseline: Callable[..., Any], std_given: bool
) -> dict[str, Any]:
    """Build the models on trial, and return the settings that apply to this environment."""
    if settings["algo"] == "sac":
        _require_suited_to_sac(env, settings)
    has_images = is_image(describe(env).get("box", ()))
    settings = {
        **settings,
        "convolutions": settings["convolutions"] and has_images,
        "wide_actions": settings["wide_actions"] and is_wide(describe_actions(env.action_space)),
    }
    space = action_space_of(env)
    is_open = settings["wide_actions"] and open_parts(space.low, space.high).any()
    if is_open and not std_given:
        raise ValueError(
            f"the actions {space} lack a bound, so their scale is unknown; give the space finite "
            "bounds, or set init_std (--init-std) to the size of a typical action"
        )
    policy, _ = models_for(env, settings, make_baseline, [0, 0])
    if is_open or settings["algo"] == "sac":
        return settings
    if not isinstance(policy.actions, CategoricalActions):
        return {**settings, "init_std": core_of(policy).settings["init_std"]}
    if std_given:
        raise ValueError(f"init_std needs actions in a Box, got {env.action_space}")
    return {**settings, "init_std": None}


def models_for(
    env: Any,
    settings: Mapping[str, Any],
    make_baseline: Callable[..., Any],
    seeds: list[int],
    **of_this_process: Any,
) -> tuple[Policy, Any]:
    policy_seed, baseline_seed = seeds
    own = {name: settings[name] for name in (*POLICY_SETTINGS, "convolutions")}
    space = env.action_space
    if settings["wide_actions"]:
        space = action_space_of(env)
        own["open_unit"] = 1.0
        if open_parts(space.low, space.high).any():
            own |= {"open_unit": own["init_std"], "init_std": 1.0}
    make_policy = partial(Policy, env, space, settings["algo"], seed=policy_seed, **of_this_process)
    if settings["algo"] == "sac":
        with planning(settings["steps"] * settings["iterations"]):
            critic = _q_critic(env, settings, make_baseline, seed=baseline_seed, **of_this_process)
        own["critic_sizes"] = core_of(critic).learner.twins.hidden_sizes
        return make_policy(**own), critic
    policy = make_policy(**own)
    discount = settings["discount"]
    gae_lambda = settings["gae_lambda"]
    if make_baseline is Critic:
        make_baseline = partial(Critic, discount=discount, gae_lambda=gae_lambda)
    baseline = make_baseline(env, seed=baseline_seed, **of_this_process)
    if isinstance(baseline, QCritic):
        raise ValueError(f"a QCritic gives no advantages for {settings['algo']}; use it with sac")
    if isinstance(baseline, Critic):
        baseline.advantage_settings(discount, gae_lambda)  # It refuses another discount.
        if baseline.heads != 1:
            raise ValueError(f"train needs a critic with one head, got {baseline.heads}")
    return policy, baseline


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


def _q_critic(
    env: Any, settings: Mapping[str, Any], make_baseline: Callable[..., Any], **arguments: Any
) -> QCritic:
    """A user's function chooses the critic's settings itself, as it does for a `Critic`."""
    if make_baseline in (Critic, QCritic):
        own = {name: settings[name] for name in _CRITIC_SETTINGS}
        return QCritic(env, **own, **arguments)
    critic = make_baseline(env, **arguments)
    if not isinstance(critic, QCritic):
        raise ValueError(f"SAC's baseline must be a QCritic, got a {type(critic).__name__}")
    for name in ("discount", "replay_ratio", "memory"):
        if (own := core_of(critic).settings[name]) != settings[name]:
            raise ValueError(f"{name} is {settings[name]}, but the QCritic's is {own}")
    return critic
