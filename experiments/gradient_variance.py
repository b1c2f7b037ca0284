"""The variance of the policy-gradient estimate under each baseline, at a fixed policy.

The estimate is the mean over 4,000 steps of ∇ log π × (return - value), so no baseline biases it.
Each baseline is fitted to the earlier batches, and never to the one that it is used on.
"""

import common

common.use_one_core()

import gymnasium as gym
import numpy as np

import baselines_fit as bf
from baselines_fit.baselines.names import BASELINES
from baselines_fit.engines.base import Block
from baselines_fit.fitting.model import core_of
from baselines_fit.optimizers.objective import old_outputs
from baselines_fit.policy_gradient.sampler import Sampler

PRETRAINING = {"CartPole-v1": 4, "Pendulum-v1": 15, "InvertedPendulum-v5": 10, "Hopper-v5": 15}
NAMES = ("zero", "linear", "mlp", "value")
WARM_UP, BATCHES = 20, 30


def gradient(policy: object, paths: list[dict]) -> np.ndarray:
    learner, state = core_of(policy).learner, policy.state_dict()
    x, actions, advantages = (
        np.concatenate([p[key] for p in paths]) for key in ("observations", "actions", "advantages")
    )
    x = np.clip((x - state["x_mean"]) / state["x_std"], -10, 10).astype("f")
    block = Block(x, actions.astype("f"), advantages=advantages.astype("f"))
    old = old_outputs(learner.engine, learner.network, state["params"], block, 1)
    block = old.added_to(block)
    sums = learner.engine.sums(state["params"], block, learner.loss, 1, with_gradient=True)
    return -sums.gradient / len(x)


def variances(name: str) -> np.ndarray:
    """For each baseline, the trace of the estimate's covariance."""
    policy, env = bf.train(name, iterations=PRETRAINING[name], seed=0).policy, gym.make(name)
    sampler = Sampler(env, policy, np.random.default_rng(1))
    baselines, estimates = [BASELINES[kind](env, seed=0) for kind in NAMES], []
    for _ in range(WARM_UP + BATCHES):
        paths = sampler.collect(4000)[0]
        for baseline in baselines:
            bf.add_advantages(paths, baseline, gae_lambda=1)
            estimates.append(gradient(policy, paths))
            baseline.fit(paths)
    return (
        np.reshape(estimates, (WARM_UP + BATCHES, len(NAMES), -1))[WARM_UP:].var(0, ddof=1).sum(1)
    )


def main() -> None:
    options = common.parser(__doc__).parse_args()
    relative = {env: (own := variances(env)) / own[0] for env in PRETRAINING}
    print(f"Variance over {BATCHES} batches, relative to no baseline\n")
    common.print_table(
        ("Task", *NAMES), [(env, *(f"{v:.3g}" for v in row)) for env, row in relative.items()]
    )
    bars = {
        f"{env}: {kind}": v
        for env, row in relative.items()
        for kind, v in zip(NAMES[1:], row[1:], strict=True)
    }
    common.save_figure(
        common.bar_chart(bars, "variance, relative to no baseline", log=True),
        options.out,
        "gradient_variance",
    )


if __name__ == "__main__":
    main()
