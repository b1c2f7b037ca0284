"""What a checkpoint holds of its models besides their states: the settings that they had."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from ..errors import warn
from ..fitting.core import SAVED_OPTIMIZERS, Core
from ..fitting.model import Model, core_of
from ..storage.arguments import decode, encode
from ..storage.migrations.settings import migrated_arguments

# For each model's name, this has its "settings", and the optimiser's fields that were "assigned".
Described = Mapping[str, Mapping[str, Any]]


def described(objects: Mapping[str, Any]) -> Described:
    cores = {name: core_of(item) for name, item in objects.items() if isinstance(item, Model)}
    return {
        name: {"settings": core.description(), "assigned": _assigned_fields(core)}
        for name, core in cores.items()
    }


def _assigned_fields(core: Core[Any]) -> dict[str, Any]:
    """Return the fields in which the optimiser differs from the one the model was built with."""
    optimizer = getattr(core.learner, "optimizer", None)
    if type(optimizer) is not type(core.first_optimizer):
        return _fields(optimizer)
    first = _fields(core.first_optimizer)
    return {name: value for name, value in _fields(optimizer).items() if value != first[name]}


def _fields(optimizer: Any) -> dict[str, Any]:
    """An optimiser of the user's own class has none that a file could hold."""
    return (
        encode(optimizer, SAVED_OPTIMIZERS) if type(optimizer) in SAVED_OPTIMIZERS.values() else {}
    )


def restore_optimizers(objects: Mapping[str, Any], saved: Described, undo: ExitStack) -> None:
    """Make again the changes that had been assigned to the models' optimisers.

    The rest is left as the program gives it, since that may mean to go on with other settings.
    ``undo`` is given what puts the models back.
    """
    for name, entry in saved.items():
        model = objects.get(name)
        if not (entry["assigned"] and isinstance(model, Model) and hasattr(model, "optimizer")):
            continue
        before = model.optimizer
        optimizer = _with_fields(before, entry["assigned"])
        undo.callback(model.load_state_dict, model.state_dict())
        undo.callback(core_of(model).change_optimizer, before)
        core_of(model).change_optimizer(optimizer)


def _with_fields(optimizer: Any, assigned: Mapping[str, Any]) -> Any:
    """Fields that name a class are a whole optimiser. Others change one that has them all."""
    decoded = decode({"optimizer": dict(assigned)}, SAVED_OPTIMIZERS, {})["optimizer"]
    if not isinstance(decoded, dict):
        return decoded
    has_them = decoded.keys() <= _fields(optimizer).keys()
    return replace(optimizer, **decoded) if has_them else optimizer


def warn_of_differences(objects: Mapping[str, Any], saved: Described) -> None:
    """Say which settings of the models are not those with which the checkpoint was saved."""
    for name, entry in described(objects).items():
        before = saved.get(name, {}).get("settings", {})
        before = before and migrated_arguments(before["class"], before)
        differences = [
            f"{key} = {before[key]!r}, and goes on with {value!r}"
            for key, value in entry["settings"].items()
            if before.get(key, value) != value
        ]
        if differences:
            warn(f"in the checkpoint, {name!r} had " + "; it had ".join(differences))
