"""What follows from a setting's declaration. A new setting is tested here without an edit."""

import inspect
import json
import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytest
from helpers import episodes

import baselines_fit as bf
from baselines_fit.algorithms import ALGORITHMS
from baselines_fit.algorithms.learner import settings_class
from baselines_fit.algorithms.on_policy import OnPolicy
from baselines_fit.cli import fit_settings as fit
from baselines_fit.cli.flags import flag_of
from baselines_fit.cli.main import main
from baselines_fit.fitting.model import core_of
from baselines_fit.runs.settings import declared
from baselines_fit.trainer.settings import KEYWORDS, MAY_CHANGE

# These are two values for a setting, each with the text that its flag takes.
BY_TYPE = {
    int: [(2, "2"), (3, "3")],
    float: [(0.25, "0.25"), (0.5, "0.5")],
    Sequence[int]: [([3, 2], "3,2"), ([4], "4")],
    Sequence[str]: [(["a"], "a"), (["b"], "b")],
    Mapping[str, Any]: [({"g": 2}, "g=2"), ({"g": 3}, "g=3")],
}
BY_NAME = {
    "algo": ["trpo", "vpg"],
    "baseline": ["zero", "linear"],
    "decimal": ["point", "comma"],
    "learning_rate": [0.001, 0.002],
    "time_limit": [5, 6],
    "replay_ratio": [1.5, 2.5],
}
# Each of these has tests of its own.
NEEDING_MORE = {"wrappers", "masks", "start_from", "log_info"}
NEEDING_MORE |= {"demonstrations", "privileged", "hindsight"}
COMMAND_SETTINGS = {
    "train": KEYWORDS,
    "fit": fit.FIT_ROLLOUTS | fit.FIT_TABLE | fit.STOPPING | fit.FIT_EITHER,
}
GIVEN = [
    pytest.param(command, setting, id=f"{command}-{name}")
    for command, settings in COMMAND_SETTINGS.items()
    for name, setting in settings.items()
    if setting.help and name not in NEEDING_MORE
]


def examples(setting):
    """Give two values of the setting, each with its flags."""
    flag = flag_of(setting)
    if setting.name in BY_NAME:
        return [(value, [flag, str(value)]) for value in BY_NAME[setting.name]]
    if setting.name == "baseline_args":
        return [({"name": name}, [flag, f"name={name}"]) for name in "ab"]
    if setting.type is bool:
        return [(True, [flag]), (False, [flag.replace("--", "--no-")])]
    return [(value, [flag, text]) for value, text in BY_TYPE[setting.type]]


def short_run(command, name, folder):
    """Give the arguments of a short run to which this setting applies, but without its flag."""
    if command == "train":
        source = "Pendulum-v1"
        algo = next((each for each in ALGORITHMS if name in declared(settings_class(each))), "ppo")
        others = {"algo": algo, "steps": 32, "iterations": 1, "baseline": "zero"}
        if not issubclass(ALGORITHMS[algo], OnPolicy):
            del others["baseline"]
        if name == "total_steps":
            del others["iterations"]
    elif name in fit.FIT_ROLLOUTS:
        source = folder / "rollouts.npz"
        bf.write_rollouts(source, [episodes(2, 5), episodes(2, 5)])
        others = {"baseline": "zero"}
    else:
        source = folder / "table.csv"
        rows = np.random.default_rng(0).random((30, 3))
        np.savetxt(source, rows, delimiter=",", header="a,b,y")
        others = {"target": "y", "epochs": 1}
    flags = [f"--{other}={value}" for other, value in others.items() if other != name]
    return [command, str(source), "--out", str(folder / "run"), *flags]


def recorded(run):
    return json.loads((run / "variant.json").read_text())


@pytest.mark.parametrize(("command", "setting"), GIVEN)
def test_a_setting_has_a_flag_is_recorded_and_is_compared(command, setting, tmp_path, capsys):
    name = setting.name
    run = tmp_path / "run"
    arguments = short_run(command, name, tmp_path)
    (first, first_flags), (second, second_flags) = examples(setting)
    assert main([*arguments, *first_flags]) == 0
    assert recorded(run)[name] == first

    assert main([*arguments, "--resume"]) == 0
    assert recorded(run)[name] == first

    status = main([*arguments, "--resume", *second_flags])
    if name in (MAY_CHANGE if command == "train" else fit.MAY_CHANGE):
        assert (status, recorded(run)[name]) == (0, second)
    else:
        assert (status, recorded(run)[name]) == (2, first)
        refusal = f"has {name} = {first!r}, so it cannot resume with {second!r}"
        assert refusal in capsys.readouterr().err


def test_only_what_does_not_change_the_learning_and_a_runs_length_may_change():
    assert set(MAY_CHANGE) == {"iterations", "total_steps", "tags", "evaluate_every", "log_info"}
    assert set(fit.MAY_CHANGE) == {"epochs", "file"}


def test_a_run_that_records_only_what_the_first_release_did_gets_the_former_values(tmp_path):
    """It fails for a new setting that has a default, but no former value."""
    bf.train("Pendulum-v1", tmp_path, algo="trpo", baseline="value", iterations=1, steps=16)
    whole = recorded(tmp_path)
    kept = {name: whole[name] for name in ("command", "env", "iterations", "steps", "seed")}
    (tmp_path / "variant.json").write_text(json.dumps(kept))
    bf.train("Pendulum-v1", tmp_path, resume=True)
    assert recorded(tmp_path) == whole


@pytest.mark.parametrize("algo", ALGORITHMS)
def test_an_algorithms_settings_reach_its_learner(algo):
    names = KEYWORDS.keys() & declared(settings_class(algo)).keys() - {"steps", "hidden_sizes"}
    names -= NEEDING_MORE
    given = {name: examples(KEYWORDS[name])[0][0] for name in names}
    with warnings.catch_warnings(action="ignore", category=bf.NonFiniteWarning):  # They are wild.
        trained = bf.train("Pendulum-v1", algo=algo, iterations=1, steps=16, **given)
    learner = core_of(trained.policy).learner
    assert names
    assert {name: getattr(learner.settings, name) for name in names} == given


def test_the_signature_and_the_docstring_show_the_settings():
    parameters = inspect.signature(bf.train).parameters
    others = {"env", "out", "callback", "group", "resume", "tensorboard", "progress"}
    others.add("checkpoint_every")
    assert parameters.keys() == KEYWORDS.keys() | others
    for name in KEYWORDS:
        assert parameters[name].default is None
        assert f"\n    {name}: " in bf.train.__doc__
    assert "the algorithm; default: ppo" in bf.train.__doc__
    assert re.search("default: 1024 in ppo.*; 4000 in trpo", bf.train.__doc__)


@pytest.mark.parametrize(
    ("keyword", "ending"),
    [("learning_rat", "; did you mean 'learning_rate'?"), ("wide_actions", "'wide_actions'")],
)
def test_an_unknown_keyword_is_refused(keyword, ending, tmp_path):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{keyword}'") as raised:
        bf.train("CartPole-v1", tmp_path / "run", **{keyword: 1})
    assert str(raised.value).endswith(ending)
    assert not (tmp_path / "run").exists()


def test_a_long_seed_is_not_rounded(tmp_path):
    seed = 2**62 + 1
    assert main([*short_run("train", "seed", tmp_path), "--seed", str(seed)]) == 0
    assert recorded(tmp_path / "run")["seed"] == seed
