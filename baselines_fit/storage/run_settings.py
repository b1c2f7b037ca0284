"""The settings of `train` and `fit`.

Each is declared here once. Its keyword, flag, help, check and record follow from that, and so does
how a run resumes. They lie this low because the reading of runs needs their former values too.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from .. import checks, limits
from .declaration import Setting, by_name, plain_mapping


def _std(name: str, std: Any) -> float | str:
    return std if std == "auto" else checks.number(name, std)


def _rows(name: str, rows: Any) -> int | str:
    return rows if rows == "auto" else checks.integer(name, rows)


def _texts(name: str, texts: Any) -> list[str]:
    texts = [texts] if isinstance(texts, str) else texts
    if not isinstance(texts, list | tuple) or not all(isinstance(t, str) and t for t in texts):
        raise TypeError(f"{name} must be a list of names, got {texts!r}")
    return list(texts)


def _tags(name: str, tags: Any) -> dict[str, Any]:
    if isinstance(tags, list | tuple):
        tags = dict.fromkeys(tags, True)
    return plain_mapping(name, tags)


_BASELINE = Setting("baseline", str | Callable[..., Any], "the value baseline", former="value")
_DISCOUNT = Setting(
    "discount", float, "the returns' gamma", check=checks.fraction, default=0.99, former=0.99
)
_SEED = Setting(
    "seed",
    int,
    "the same seed and number of workers give the same run",
    check=partial(checks.integer, minimum=0),
)
_WORKERS = Setting(
    "workers",
    int,
    "the processes to start",
    check=limits.integer_up_to(limits.WORKERS),
    default=1,
    former=1,
)

# A setting that any algorithm lists in its `defaults` is refused by those that do not.
TRAIN = by_name(
    Setting(
        "env_kwargs",
        Mapping[str, Any],
        "arguments of the environment",
        check=plain_mapping,
        default={},
        former={},
        flag="--env-arg",
    ),
    Setting(
        "wrappers",
        Sequence[str | Callable[..., Any]],
        "what to wrap the environment in, the innermost first; as text, MODULE:NAME or "
        "MODULE:NAME(ARGUMENTS)",
        check=_texts,
        default=(),
        former=(),
        flag="--wrapper",
        metavar="MODULE:NAME",
    ),
    Setting(
        "masks",
        bool,
        "whether to obey the environment's action masks, if it gives any",
        check=checks.flag,
        default=True,
        former=False,
    ),
    Setting("algo", str, "the algorithm", default="ppo", former="trpo"),
    replace(_BASELINE, default="critic"),
    Setting(
        "baseline_args",
        Mapping[str, Any],
        "arguments of the baseline",
        check=plain_mapping,
        default={},
        former={},
        flag="--baseline-arg",
    ),
    Setting(
        "start_from",
        Any,
        "a run's directory or a policy, whose weights and statistics begin this run",
        metavar="RUN",
    ),
    Setting(
        "iterations",
        int,
        "the batches to sample and learn from",
        check=checks.integer,
        default=100,
        may_change=True,
    ),
    Setting(
        "total_steps",
        int,
        "the run's length in steps, in place of iterations; rounded up to whole batches",
        check=checks.integer,
        may_change=True,
    ),
    _DISCOUNT,
    Setting("steps", int, "steps in a batch, over all workers", check=checks.integer, former=4000),
    Setting(
        "envs",
        int,
        "each worker's environments",
        check=limits.integer_up_to(limits.ENVIRONMENTS),
        former=1,
    ),
    Setting("gae_lambda", float, "the advantages' lambda", check=checks.fraction, former=0.95),
    Setting(
        "hidden_sizes",
        Sequence[int],
        "the widths of the hidden layers, in the policy and the critic",
        check=checks.integers,
        former=(64, 64),
        metavar="WIDTH",
    ),
    Setting(
        "init_std",
        float,
        "a Gaussian policy's first std, where the bounds are 1 from the centre; auto is "
        "1 / sqrt(n) for an action of n numbers, but at most 0.6",
        check=_std,
        former=1.0,
    ),
    Setting(
        "entropy",
        float,
        "the weight of the entropy bonus",
        check=partial(checks.number, closed="["),
        former=0.0,
    ),
    Setting(
        "learning_rate", float, "Adam's rate; in PPO its greatest", check=checks.number, former=0.01
    ),
    Setting("clip", float, "how far PPO's ratio may move from 1", check=checks.number, former=0.2),
    Setting(
        "epochs",
        int,
        "PPO's passes over a batch",
        check=limits.integer_up_to(limits.EPOCHS),
        former=10,
    ),
    Setting(
        "minibatch",
        int,
        "the most rows in a minibatch; auto is 128, or a 32nd of a larger batch",
        check=_rows,
        former="auto",
    ),
    Setting(
        "target_kl",
        float,
        "the mean KL of an update above which PPO lowers its rate",
        check=checks.number,
        former=0.03,
    ),
    Setting("step_size", float, "the most mean KL of a step", check=checks.number, former=0.05),
    Setting(
        "replay_ratio",
        float,
        "the remembered rows that are fitted for each step, which trades time for samples",
        check=partial(checks.number, low=1, closed="["),
    ),
    Setting("memory", int, "the most steps that are remembered", check=checks.integer),
    Setting("critic_sizes", Sequence[int], check=checks.integers),  # SAC's actor holds a copy.
    # These two hold only where the spaces call for them. A run without them keeps its form.
    Setting("convolutions", bool, default=True, former=False),
    Setting("wide_actions", bool, default=True, former=False),
    # These three may change, since they have no effect on what is learned.
    Setting(
        "evaluate_every",
        int,
        "the steps between evaluations of the most likely actions, which keep best.npz",
        check=checks.integer,
        may_change=True,
    ),
    Setting(
        "log_info",
        Sequence[str],
        "a key of info, to log as its mean over the last steps of episodes",
        check=_texts,
        default=(),
        former=(),
        may_change=True,
        metavar="KEY",
    ),
    Setting(
        "tags",
        Mapping[str, Any],
        "more settings to record, by which runs can be grouped",
        check=_tags,
        default={},
        former={},
        may_change=True,
        flag="--tag",
    ),
    _SEED,
    _WORKERS,
)

# These defaults apply only with certain other flags and data, so `fit` chooses among them.
VALIDATION = 0.2
TABLE_EPOCHS = 100
CALIBRATED_EPOCHS = 500  # This is only a limit, since a calibrated run stops by itself.
CALIBRATED_PATIENCE = 50

# These serve a table, and rollouts that are a single batch.
STOPPING = by_name(
    Setting(
        "epochs",
        int,
        "the passes over the data; "
        f"default for a table: up to {CALIBRATED_EPOCHS} when calibrating, or else {TABLE_EPOCHS}",
        check=checks.integer,
        may_change=True,
    ),
    Setting(
        "patience",
        int,
        "stop after N epochs with no better validation loss; "
        f"default for a table: {CALIBRATED_PATIENCE} when calibrating without --epochs",
        check=checks.integer,
    ),
    Setting(
        "validation",
        float,
        f"the share to hold out; default: {VALIDATION}, "
        "but 0 for a table without calibration or --patience",
        check=partial(checks.number, high=1, closed="["),
        metavar="SHARE",
    ),
)
FIT_ROLLOUTS = by_name(
    replace(_BASELINE, default="value"),
    _DISCOUNT,
    Setting(
        "time_limit",
        int,
        "the most steps in an episode, for D4RL's arrays without timeouts",
        check=checks.integer,
        former=10**12,
    ),
)
FIT_TABLE = by_name(
    Setting("target", Sequence[str], "a column to predict", metavar="COLUMN"),
    Setting(
        "decimal", str, "the decimal mark, for a column in which 1.250 could mean 1.25 or 1250"
    ),
    Setting("learning_rate", float, "Adam's rate", check=checks.number, default=3e-3, former=3e-3),
    Setting(
        "anneal",
        float,
        "multiplies the learning rate after each epoch",
        check=partial(checks.number, high=1, closed="]"),
        metavar="FACTOR",
    ),
    Setting(
        "calibrate",
        bool,
        "stop, keep the best model and set its std, all by held-out rows; default: on",
        former=False,
    ),
)
FIT_EITHER = by_name(
    Setting("file", str, may_change=True),  # The checksum stands for it.
    Setting(
        "ignore",
        Sequence[str],
        "a column to skip, or a part of a Minari data set's observations",
        default=(),
        former=(),
        metavar="NAME",
    ),
    replace(_SEED, default=0),
    _WORKERS,
)

COMMAND_SETTINGS = {"train": TRAIN, "fit": FIT_ROLLOUTS | FIT_TABLE | STOPPING | FIT_EITHER}
