"""Batches as a trainer gives them to a critic, from processes whose values are known."""

import numpy as np


def arrays(states, rewards, **more):
    """The arguments of `update`, from the states before and after each step."""
    going_on = np.zeros(states[1:].shape[:2], bool)
    return {
        "observations": states[:-1],
        "rewards": rewards,
        "next_observations": states[1:],
        "terminated": going_on,
        "truncated": going_on.copy(),
        **more,
    }


def constant(steps, envs, seed=0, width=3):
    """The reward is always 1, so the value is 100. There is a time limit of 1,000."""
    rng = np.random.default_rng(seed)
    clock = 0
    while True:
        batch = arrays(rng.normal(size=(steps + 1, envs, width)), np.ones((steps, envs)))
        batch["truncated"][(clock + 1 + np.arange(steps)) % 1000 == 0] = True
        clock += steps
        yield batch


def drifting(steps=128, envs=8, seed=0, width=1):
    """x' = 0.9 x + 0.436 noise, and the reward is 1 + the first x."""
    rng = np.random.default_rng(seed)
    states = [rng.normal(size=(envs, width))]
    while True:
        states = states[-1:]
        for _ in range(steps):
            states.append(0.9 * states[-1] + 0.436 * rng.normal(size=(envs, width)))
        joined = np.array(states)
        yield arrays(joined, 1 + joined[:-1, :, 0])


def drifting_error(values_of, discount=0.99, width=1):
    """The root mean square error of a value function on that process."""
    x = np.random.default_rng(99).normal(size=(500, width))
    true = 1 / (1 - discount) + x[:, 0] / (1 - 0.9 * discount)
    return np.sqrt(np.mean(np.square(values_of(x) - true)))


def remembered(batch):
    """The batch, from a policy that never changes."""
    return {
        **batch,
        "actions": np.zeros(batch["terminated"].shape),
        "log_prob": lambda observations, actions: np.zeros(len(actions)),
    }


def as_paths(batch):
    """One path for each environment, of a batch in which no episode ends."""
    return [
        {
            **{k: batch[k][:, env] for k in ("observations", "rewards", "actions") if k in batch},
            "terminated": False,
            "final_observation": batch["next_observations"][-1, env],
        }
        for env in range(batch["terminated"].shape[1])
    ]
