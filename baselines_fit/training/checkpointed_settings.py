"""What a checkpoint holds of its models besides their states: the settings that they had."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from ..errors import warn
from ..fitting.core import SAVED_OPTIMIZERS
from ..fitting.model import Model, core_of
from ..storage.settings import decode

# For each model's name, this has its "settings", and whether its optimiser was "assigned".
Described = Mapping[str, Mapping[str, Any]]


def described(objects: Mapping[str, Any]) -> Described:
    cores = {name: core_of(item) for name, item in objects.items() if isinstance(item, Model)}
    return {
        name: {"settings": core.description(), "assigned": core.optimizer_was_assigned}
        for name, core in cores.items()
    }


def restore_optimizers(objects: Mapping[str, Any], saved: Described, undo: ExitStack) -> None:
    """Give the models the optimisers that had been assigned to them.

    The arguments of a constructor are left as the program gives them, since it may mean to go on
    with others. ``undo`` is given what puts the models back.
    """
    for name, entry in saved.items():
        model = objects.get(name)
        if not (entry["assigned"] and isinstance(model, Model) and hasattr(model, "optimizer")):
            continue
        try:
            decoded = decode({"optimizer": entry["settings"]["optimizer"]}, SAVED_OPTIMIZERS, {})
        except ValueError:
            continue  # It was the user's own code. The warning of differences names it.
        core = core_of(model)
        undo.callback(model.load_state_dict, model.state_dict())
        undo.callback(setattr, core, "optimizer_was_assigned", core.optimizer_was_assigned)
        undo.callback(core.change_optimizer, core.learner.optimizer)
        core.change_optimizer(decoded["optimizer"])
        core.optimizer_was_assigned = True


def warn_of_differences(objects: Mapping[str, Any], saved: Described) -> None:
    """Say which settings of the models are not those with which the checkpoint was saved."""
    for name, entry in described(objects).items():
        before = saved.get(name, {}).get("settings", {})
        differences = [
            f"{key} = {before[key]!r}, and goes on with {value!r}"
            for key, value in entry["settings"].items()
            if before.get(key, value) != value
        ]
        if differences:
            warn(f"in the checkpoint, {name!r} had " + "; it had ".join(differences))
