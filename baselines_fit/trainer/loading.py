"""Loading from a file or from a run's directory, even if the run was stopped."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..algorithms.policy import Policy, take_actions_of
from ..checks import Array
from ..envs import spaces
from ..envs.actions import describe_actions
from ..envs.making import Source
from ..errors import warn
from ..fitting import saving
from ..fitting.core import STATE_PREFIX
from ..fitting.model import core_of
from ..runs.checkpoints import newest_states
from ..runs.resuming import BEST_FILE, SEEDS_FILE, saved_settings
from ..storage.files import MAX_BYTES, NewerFormatError, OverLimitError, PathLike, as_path, read_npz
from ..storage.migrations.settings import first_policy_header, migrated_arguments
from ..storage.state_dicts import prefixed, under, without

_FILE_PREFIX = "file."
_NOTE_PREFIX = "note."
_FINAL_FILES = ("policy.npz", "model.npz")
_NOT_STATE = (_FILE_PREFIX, _NOTE_PREFIX)


class CheckpointedPolicy:
    """Puts a policy's settings in a checkpoint beside its state, so that it loads from there.

    ``notes`` are what else the trainer keeps. They go here because a stored checkpoint must have
    every object that is restored, whereas it may lack any of these.
    """

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._describe_policy()
        self.notes: dict[str, Array] = {}

    def state_dict(self) -> dict[str, Any]:
        return {**self._policy.state_dict(), **self._header, **prefixed(_NOTE_PREFIX, self.notes)}

    def load_state_dict(self, state: Mapping[str, Array]) -> None:
        own = core_of(self._policy).settings
        header = under(_FILE_PREFIX, state) or first_policy_header(
            own["env_spec"], own["action_space"], own["algo"]
        )
        stored = migrated_arguments("Policy", json.loads(str(header["settings"])))
        take_actions_of(self._policy, stored)
        self._describe_policy()
        self._policy.load_state_dict(without(state, *_NOT_STATE))
        self.notes.clear()
        self.notes.update(under(_NOTE_PREFIX, state))

    def _describe_policy(self) -> None:
        """Keep the entries of the policy's file other than its state, as numbers and text."""
        header = core_of(self._policy).file_arrays({})
        self._header = {_FILE_PREFIX + name: array.item() for name, array in header.items()}


def load(file: PathLike, *, max_bytes: int = MAX_BYTES, **code: Any) -> Any:
    """Return the model that `save` wrote, the one in a failure's record, or that of a run.

    The directory of a `train` run gives its policy, as of its newest checkpoint, so the run may
    have been stopped or may still be going. The directory of a ``fit`` run gives its model.

    ``code`` gives what a file cannot hold: a ``mean_network`` or a function nonlinearity, and
    optionally a ``group``, ``logger`` or ``error_file``. A file that declares more than
    ``max_bytes`` of data is refused.
    """
    path = as_path("file", file)
    if not path.is_dir():
        return saving.load(path, max_bytes=max_bytes, **code)

    if (path / SEEDS_FILE).exists():
        raise ValueError(f"{path} holds a run for each of several seeds; name one, such as seed-0")

    # A run that was extended and then stopped still has its earlier policy.npz.
    try:
        ranks = newest_states(path / "checkpoints", max_bytes, with_blocks=False)
    except (NewerFormatError, OverLimitError):
        raise
    except ValueError as error:
        if not any((path / name).exists() for name in _FINAL_FILES):
            raise
        warn(f"{error}; so the model is the one that the run saved when it last came to an end")
        ranks = []
    entries = under("policy/", ranks[0]) if ranks else {}
    if entries:
        header = under(_FILE_PREFIX, entries) or _absent_header(path, max_bytes)
        arrays = {**header, **prefixed(STATE_PREFIX, without(entries, *_NOT_STATE))}
        policy = saving.model_from(path, arrays, code)
        if policy.state_dict()["x_count"] == 0:
            warn(f"the policy in {path} is untrained, since its run has not yet made an update")
        return policy
    for name in _FINAL_FILES:
        if (path / name).exists():
            return saving.load(path / name, max_bytes=max_bytes, **code)
    raise ValueError(f"{path} holds no policy, no model.npz and no checkpoint of a policy")


def load_policy(path: Path, max_bytes: int, best: bool = False) -> Policy:
    best = best and not (path / SEEDS_FILE).exists()  # `load` asks for one of those runs.
    if best and not (path / BEST_FILE).is_file():
        raise ValueError(
            f"{path} is not a run with a {BEST_FILE}, which a run has after its first evaluation; "
            "train with --evaluate-every"
        )
    path = path / BEST_FILE if best else path
    model = load(path, max_bytes=max_bytes)
    if not isinstance(model, Policy):
        raise ValueError(f"{path} holds a {type(model).__name__}, and not a policy from train")
    return model


def _absent_header(run: Path, max_bytes: int) -> dict[str, Array]:
    """Find the rest of a policy's file, for a checkpoint that holds only its state."""
    if (run / "policy.npz").exists():
        return without(read_npz(run / "policy.npz", max_bytes), STATE_PREFIX)
    settings = saved_settings(run)
    name = str(settings.get("env"))
    if ":" in name:  # Loading never imports a module that a file names.
        raise ValueError(f"{run} does not describe its policy; resume it for one iteration")
    with Source(name, {}).opened() as env:
        described = spaces.describe(env), describe_actions(env.action_space)
    return first_policy_header(*described, settings["algo"])
