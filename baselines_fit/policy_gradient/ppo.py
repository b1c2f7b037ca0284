"""Proximal policy optimisation (Schulman et al., 2017), with a rate that the KL steers."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from ..checks import Array
from ..engines.base import AdamState, Block, Minibatches
from ..engines.losses import Surrogate
from ..fitting.learner import DivergedError, State, Step
from ..fitting.optimization import OPTIMIZER_PREFIX
from ..optimizers.adam import AdamOptimizer, step_schedule
from ..optimizers.minibatches import edges_of
from ..optimizers.objective import Objective
from ..storage.state_dicts import prefixed, under
from .learner import PolicyLearner

CLIP = 0.2
EPOCHS = 10
MINIBATCH_ROWS = 128
MOST_MINIBATCHES = 32  # An epoch has no more than this, since in a group each is an exchange.
MAX_GRAD_NORM = 0.5
TARGET_KL = 0.03
MOST_CHANGE = 1.25  # One update's KL changes the throttle by no more than this factor.
LEAST_THROTTLE = 0.01
MOST_KL = 100.0  # The clipped loss can stay small while the policy is ruined, but the KL cannot.


@dataclass(frozen=True, kw_only=True)
class PPO(PolicyLearner):
    """Adam's rate is ``learning_rate`` × the share of the run that remains × a throttle.

    No one rate suits all tasks, since the same step moves some policies much further than others.
    So the throttle, which is at most 1, falls while the KL is above its target.
    """

    learning_rate: float

    defaults: ClassVar[dict[str, Any]] = {
        "steps": 1024,
        "envs": 8,
        "gae_lambda": 0.9,
        "hidden_sizes": (64, 64),
        "init_std": "auto",
        "entropy": 0.0,
        "learning_rate": 1e-3,
    }

    @property
    def loss(self) -> Surrogate:
        return Surrogate(clip=CLIP, entropy=self.entropy)

    def initial_entries(self) -> State:
        adam = AdamOptimizer().initial_state(self.network.size, "float32")
        return {
            **prefixed(OPTIMIZER_PREFIX, adam),
            "remaining": np.ones(()),
            "throttle": np.ones(()),
        }

    def scheduled(self, state: State, remaining: float) -> State:
        return {**state, "remaining": np.array(remaining)}

    def rate(self, state: State) -> float:
        return float(self.learning_rate * state["remaining"] * state["throttle"])

    def figures(self, state: State, steps: list[Step]) -> dict[str, float]:
        return {"MeanKL": steps[0].kl if steps else math.nan, "LearningRate": self.rate(state)}

    def improve(self, state: State, block: Block, objective: Objective) -> Step:
        adam = under(OPTIMIZER_PREFIX, state)
        minibatches = _minibatches(block, objective, self.rate(state), adam["steps"])
        adam_steps = len(minibatches.schedule)

        # All the epochs are one compiled loop, unless a group has to add up each gradient.
        start = AdamState(state["params"], adam["first_moment"], adam["second_moment"])
        descent = objective.engine.descent(start, self.loss, MAX_GRAD_NORM, objective.threads)
        group = objective.group
        descent.run(minibatches, group.allreduce if group.size > 1 else None)
        params, first_moment, second_moment = descent.result()

        before = objective.measure(state["params"])
        after = objective.measure(params)
        if not after.kl <= MOST_KL:
            raise DivergedError(f"the policy moved by a KL of {after.kl:.4g}")
        adam = {
            "first_moment": first_moment,
            "second_moment": second_moment,
            "steps": adam["steps"] + adam_steps,
        }
        new_state = {
            **state,
            "params": params,
            **prefixed(OPTIMIZER_PREFIX, adam),
            "throttle": _steered(state, after.kl),
        }
        return Step(new_state, before.loss, after.loss, kl=after.kl, evaluations=adam_steps)


def _minibatches(block: Block, objective: Objective, rate: float, earlier: Array) -> Minibatches:
    """Deal the rows into minibatches, in a new order for each epoch."""
    counts = objective.counts
    per_epoch = min(math.ceil(counts.sum() / MINIBATCH_ROWS), MOST_MINIBATCHES)
    own_sizes = np.diff(edges_of(counts, objective.group.rank, per_epoch, 0, per_epoch))
    # A gradient is divided by its minibatch's rows over the whole group.
    whole_sizes = np.diff(edges_of(counts.sum(keepdims=True), 0, per_epoch, 0, per_epoch))

    order = np.concatenate([objective.rng.permutation(len(block.x)) for _ in range(EPOCHS)])
    edges = np.concatenate([[0], np.tile(own_sizes, EPOCHS).cumsum()])
    numbers = np.arange(EPOCHS * per_epoch)
    rates = np.full(len(numbers), rate)
    schedule = step_schedule(np.tile(whole_sizes, EPOCHS), rates, earlier + numbers)
    return Minibatches(block, order, edges, schedule)


def _steered(state: State, kl: float) -> Array:
    """Return the next throttle."""
    change = np.clip(np.sqrt(TARGET_KL / max(kl, 1e-12)), 1 / MOST_CHANGE, MOST_CHANGE)
    return np.array(np.clip(state["throttle"] * change, LEAST_THROTTLE, 1.0))
