"""What to try after a run that went wrong. It names only what that run can change."""

import json
from typing import Any

from ..envs.actions import actions_for, is_box_of_floats
from ..envs.spaces import box_shapes
from ..networks.towers import is_image
from ..storage.files import MAX_BYTES, read_npz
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
    policy = _final_policy(run) if settings else None
    if policy is None or settings.get("algo") == "sac":
        return advice
    has_images = any(map(is_image, box_shapes(policy["env_spec"])))
    if is_box_of_floats(policy["action_space"]) and not has_images:
        return f"{advice} SAC explores further."
    if actions_for(policy["action_space"]).sizes and not settings.get("masks"):
        return f"{advice} If some actions are of no use in a state, give it action masks."
    return advice


def advice_on_baseline(run: RunLog) -> str:
    if run.ours and run.settings.get("baseline") not in (None, "critic"):
        return "The baseline critic may do better, or more steps in an iteration."
    return (
        "Check that the observations show what the returns depend on, and that the rewards' scale "
        "suits the baseline, or collect more steps in an iteration."
    )


def _final_policy(run: RunLog) -> dict[str, Any] | None:
    """Return the settings of the run's policy, which alone record the spaces."""
    try:
        return json.loads(str(read_npz(run.file.with_name("policy.npz"), MAX_BYTES)["settings"]))
    except (OSError, ValueError, KeyError):
        return None
