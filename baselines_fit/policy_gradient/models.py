"""Builds a run's policy and baseline."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ..baselines.critic.critic import Critic
from ..baselines.q_critic.critic import QCritic
from ..fitting.model import core_of
from ..fitting.planning import planning
from ..paths.wrappers import action_space_of, own_action_space
from .actions import open_parts
from .algorithms import POLICY_SETTINGS
from .environments import Source
from .policy import Policy
from .starting import start_with

# The default critics take these from the run's settings.
_CRITIC_SETTINGS = ("discount", "hidden_sizes", "gae_lambda")
_Q_CRITIC_SETTINGS = ("discount", "hidden_sizes", "learning_rate", "replay_ratio", "memory")


class Recipe(NamedTuple):
    """What a run is made from, besides the settings that it records."""

    source: Source
    make_baseline: Callable[..., Any]
    chosen: frozenset[str]  # These settings are more than defaults.
    trained: Policy | None = None


def models_for(
    recipe: Recipe, settings: Mapping[str, Any], env: Any, seeds: list[int], **of_this_process: Any
) -> tuple[Policy, Any]:
    policy_seed, baseline_seed = seeds
    own = {name: settings[name] for name in (*POLICY_SETTINGS, "convolutions", "masks", "wrappers")}
    space = own_action_space(env)
    is_open = False
    if settings["wide_actions"]:
        space = action_space_of(env)
        is_open = bool(open_parts(space.low, space.high).any())
        own |= {"open_unit": own["init_std"], "init_std": 1.0} if is_open else {"open_unit": 1.0}

    with planning(settings["steps"] * settings["iterations"]):
        baseline = _baseline(recipe, settings, env, seed=baseline_seed, **of_this_process)
    if settings["algo"] == "sac":
        _check_q_critic(baseline, settings)
        own["critic_sizes"] = core_of(baseline).learner.twins.hidden_sizes
    else:
        _check_baseline(baseline, settings)
    policy = Policy(env, space, settings["algo"], seed=policy_seed, **own, **of_this_process)
    if recipe.trained is not None:
        resets_std = settings["init_std"] is not None and not is_open
        start_with(recipe.trained, policy, baseline, resets_std)
    return policy, baseline


def _baseline(recipe: Recipe, settings: Mapping[str, Any], env: Any, **arguments: Any) -> Any:
    """A user's function chooses the baseline's settings itself."""
    make, given = recipe.make_baseline, settings["baseline_args"]
    shared: tuple[str, ...] = ()
    if settings["algo"] == "sac" and make in (Critic, QCritic):
        make, shared = QCritic, _Q_CRITIC_SETTINGS
    elif make is Critic:
        shared = _CRITIC_SETTINGS
    try:
        return make(env, **{name: settings[name] for name in shared} | given, **arguments)
    except (TypeError, ValueError) as error:
        if not given:
            raise
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"with baseline_args = {given}: {error}") from error


def _check_baseline(baseline: Any, settings: Mapping[str, Any]) -> None:
    if isinstance(baseline, QCritic):
        raise ValueError(f"a QCritic gives no advantages for {settings['algo']}; use it with sac")
    if isinstance(baseline, Critic):
        # This refuses another discount.
        baseline.advantage_settings(settings["discount"], settings["gae_lambda"])
        if baseline.heads != 1:
            raise ValueError(f"train needs a critic with one head, got {baseline.heads}")


def _check_q_critic(critic: Any, settings: Mapping[str, Any]) -> None:
    if not isinstance(critic, QCritic):
        raise ValueError(f"SAC's baseline must be a QCritic, got a {type(critic).__name__}")
    for name in ("discount", "replay_ratio", "memory"):
        if (own := core_of(critic).settings[name]) != settings[name]:
            raise ValueError(f"{name} is {settings[name]}, but the QCritic's is {own}")
