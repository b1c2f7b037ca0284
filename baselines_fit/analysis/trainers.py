"""What is known of each trainer's log: its names for the figures, and how it counts."""

from typing import NamedTuple

Names = tuple[str, ...]  # The preferred one comes first.

EVALUATED_RETURN = "EvalReturn"
EVENT_STEP = "step"  # An event file gives these two for every point.
EVENT_TIME = "wall_time"
ENVIRONMENT_SETTINGS = ("environment.id", "env_id", "env_name", "env")


class Trainer(NamedTuple):
    """One kind of log. A log is taken to be of the first kind under whose name it has a return."""

    name: str | None = None
    returns: Names = ()
    lengths: Names = ()
    successes: Names = ()
    variances: Names = ()  # These may have any prefix, such as a model's name.
    steps: Names = ()
    iterations: Names = ()
    clocks: Names = ()  # These count the seconds since the run began.
    # A row's return is a moving average of so many episodes. With 0 it is the mean of its own.
    episodes: int = 0
    # What an event's step counts: "step", "iteration", or "vector step" for one of all its
    # parallel environments.
    events_count: str | None = None
    other_counts: str | None = None  # The tags that match this pattern count something else.
    # A log without steps may have each episode's length, or a speed and the times that it is over.
    sums_lengths: bool = False
    speed: Names = ()


def _with_ray(*names: str) -> Names:
    """Ray puts a prefix before each name in its event files."""
    return (*names, *(f"ray/tune/{name}" for name in names))


OURS = "baselines-fit"
TRAINERS = (
    Trainer(
        OURS,
        returns=(EVALUATED_RETURN,),
        lengths=("AverageLength",),
        successes=("SuccessRate",),
        variances=("ExplainedVariance", "vf_ExplainedVariance"),
        steps=("TotalSteps",),
    ),
    Trainer("rllab", returns=("AverageReturn",), iterations=("Iteration",)),
    Trainer(
        "Spinning Up",
        returns=("AverageEpRet",),
        lengths=("EpLen",),
        steps=("TotalEnvInteracts",),
        iterations=("Epoch",),
        clocks=("Time",),
        events_count="step",
    ),
    Trainer(
        "Stable-Baselines3",
        returns=("rollout/ep_rew_mean",),
        lengths=("rollout/ep_len_mean",),
        successes=("rollout/success_rate",),
        variances=("train/explained_variance",),
        steps=("time/total_timesteps",),
        iterations=("time/iterations",),
        clocks=("time/time_elapsed",),
        episodes=100,
        events_count="step",
    ),
    Trainer(
        "Stable-Baselines3",
        returns=("eval/mean_reward",),
        lengths=("eval/mean_ep_length",),
        successes=("eval/success_rate",),
        events_count="step",
    ),
    Trainer(
        "Stable-Baselines3",
        returns=("r",),
        lengths=("l",),
        clocks=("t",),
        episodes=1,
        sums_lengths=True,
    ),
    Trainer(
        "CleanRL",
        returns=("charts/episodic_return",),
        lengths=("charts/episodic_length",),
        variances=("losses/explained_variance",),
        steps=("global_step",),
        episodes=1,
        events_count="step",
    ),
    Trainer(
        "garage",
        returns=("Evaluation/AverageReturn", "Average/AverageReturn"),
        successes=("Evaluation/SuccessRate", "Average/SuccessRate"),
        steps=("TotalEnvSteps",),
        iterations=("Evaluation/Iteration",),
        events_count="step",
    ),
    Trainer(
        "rlkit",
        returns=(
            "evaluation/Average Returns",
            "eval/Average Returns",
            "evaluation/Returns Mean",
            "exploration/Average Returns",
            "expl/Average Returns",
        ),
        steps=("exploration/num steps total", "expl/num steps total", "Number of env steps total"),
        iterations=("Epoch",),
        clocks=("time/total (s)",),
    ),
    Trainer(
        "rsl_rl",
        returns=("Train/mean_reward",),
        lengths=("Train/mean_episode_length",),
        episodes=100,
        events_count="iteration",
        other_counts=".*/time",
        speed=("Perf/total_fps", "Perf/collection_time", "Perf/learning_time"),
    ),
    Trainer(
        "rsl_rl",  # This is from version 6 on.
        returns=("Training/mean_reward",),
        lengths=("Training/mean_episode_length",),
        episodes=100,
        events_count="iteration",
        other_counts=".*/time",
        speed=(
            "Performance/steps_per_second",
            "Performance/collection_time",
            "Performance/learning_time",
        ),
    ),
    Trainer(
        "Tianshou",  # Its names are those of the versions 2, 1 and 0.
        returns=(
            "training/returns_stat/mean",
            "train/returns_stat/mean",
            "train/reward",
            "test/returns_stat/mean",
            "test/reward",
        ),
        lengths=("training/lens_stat/mean", "train/lens_stat/mean", "train/length"),
        events_count="step",
        other_counts="(update|info|save)/.*",
    ),
    Trainer(
        "skrl",
        returns=("Reward / Total reward (mean)",),
        lengths=("Episode / Total timesteps (mean)",),
        events_count="vector step",
    ),
    Trainer(
        "RLlib",
        returns=_with_ray(
            "env_runners/episode_return_mean",
            "env_runners/episode_reward_mean",
            "episode_reward_mean",
            "sampler_results/episode_reward_mean",
        ),
        lengths=_with_ray("env_runners/episode_len_mean", "episode_len_mean"),
        variances=("vf_explained_var",),
        steps=_with_ray(
            "num_env_steps_sampled_lifetime", "timesteps_total", "num_env_steps_sampled"
        ),
        iterations=("training_iteration",),
        clocks=("time_total_s",),
        episodes=100,
        events_count="step",
    ),
    Trainer("Weights & Biases", clocks=("Relative Time (Process)", "Relative Time (Wall)")),
)


def names_of(figure: str) -> Names:
    """Return all trainers' names for a field of `Trainer`, since a log may mix them."""
    return tuple(name for trainer in TRAINERS for name in getattr(trainer, figure))
