"""The names that trainers give to the figures that runs are compared by, the preferred first."""


def _rllib(*names: str) -> tuple[str, ...]:
    """Ray puts a prefix before each name in its event files."""
    return (*names, *(f"ray/tune/{name}" for name in names))


# A log is taken to be from the trainer under whose name it has the return.
RETURN_KEYS_BY_TRAINER = {
    "rllab": ("AverageReturn",),
    "Spinning Up": ("AverageEpRet",),
    "Stable-Baselines3": ("rollout/ep_rew_mean", "eval/mean_reward", "r"),
    "CleanRL": ("charts/episodic_return",),
    "garage": ("Evaluation/AverageReturn", "Average/AverageReturn"),
    "rlkit": (
        "evaluation/Average Returns",
        "eval/Average Returns",
        "evaluation/Returns Mean",
        "exploration/Average Returns",
        "expl/Average Returns",
    ),
    "rsl_rl": ("Train/mean_reward",),
    "RLlib": _rllib(
        "env_runners/episode_return_mean",
        "env_runners/episode_reward_mean",
        "episode_reward_mean",
        "sampler_results/episode_reward_mean",
    ),
}
EVALUATED_RETURN = "EvalReturn"
RETURN_KEYS = (EVALUATED_RETURN, *(key for keys in RETURN_KEYS_BY_TRAINER.values() for key in keys))

# These have a row for each episode. The others are means.
EPISODE_RETURN_KEYS = ("r", "charts/episodic_return")
AVERAGING = ("Stable-Baselines3", "RLlib", "rsl_rl")  # These log a moving average of the return.
LENGTH_KEYS = ("AverageLength", "rollout/ep_len_mean", "l", "charts/episodic_length", "EpLen")

VARIANCE_KEYS = (
    "ExplainedVariance",
    "vf_ExplainedVariance",
    "train/explained_variance",
    "losses/explained_variance",
)
# garage puts its baseline's class before the name, and RLlib the name of a policy.
VARIANCE_ENDINGS = ("ExplainedVariance", "vf_explained_var")

STEP_KEYS = (
    "TotalSteps",
    "time/total_timesteps",
    "TotalEnvSteps",
    "TotalEnvInteracts",
    "exploration/num steps total",
    "expl/num steps total",
    "Number of env steps total",
    "global_step",
    *_rllib("num_env_steps_sampled_lifetime", "timesteps_total", "num_env_steps_sampled"),
)
ITERATION_KEYS = (
    "Iteration",
    "Epoch",
    "time/iterations",
    "Evaluation/Iteration",
    "training_iteration",
)
# These count the seconds since the run began.
CLOCK_KEYS = ("time/time_elapsed", "time/total (s)", "time_total_s", "Time", "t")

# An event file gives these two for every point.
EVENT_STEP = "step"
EVENT_TIME = "wall_time"
# What an event's step counts is up to its writer. These count environment steps.
COUNTING_STEPS = ("Stable-Baselines3", "CleanRL", "garage", "RLlib", "Spinning Up")

ENVIRONMENT_SETTINGS = ("environment.id", "env_id", "env_name", "env")
