"""What to try after a run that did not learn. It names only what that run can change."""

from .learning import Learning
from .run_log import RunLog


def advice_after(learning: Learning, run: RunLog) -> str:
    settings = run.settings if run.settings.get("command") == "train" else {}
    if learning.verdict == "never rose":
        return (
            "Train for longer, and check that the actions reach the environment, that the "
            "observations show its state, and the rewards' sign."
        )
    if learning.verdict == "fell":
        if not settings:
            return "Lower the learning rate, and keep the best policy."
        rate = "learning_rate" if settings.get("step_size") is None else "step_size"
        if settings.get("evaluate_every") is None:
            return f"Lower {rate}, and keep the best policy with evaluate_every."
        return f"Lower {rate}. The best policy so far is best.npz."

    advice = "The policy may never find the reward. Train for longer, or reward steps towards it."
    # The spaces are not recorded. Of new on-policy runs, those with discrete actions have no std.
    if not settings or settings.get("algo") == "sac" or settings.get("start_from"):
        return advice
    if settings.get("init_std") is not None:
        return f"{advice} On observations that are not images, SAC explores further."
    if not settings.get("masks"):
        return f"{advice} If some actions are of no use in a state, give it action masks."
    return advice
