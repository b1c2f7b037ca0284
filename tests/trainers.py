"""Batches as a trainer gives them to a critic, from processes whose values are known."""

import numpy as np
from gymnasium.spaces import Box

ACTIONS = Box(-3, 3, (1,))  # These are the bounds of a `regulator`, but for its rarest noise.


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


def regulator(gain=0.5, seed=1):
    """The policy a = -gain × x + N(0, 0.6²)."""
    rng = np.random.default_rng(seed)
    return lambda x: -gain * x + 0.6 * rng.normal(size=x.shape)


def regulated(steps=64, envs=2, seed=0, gain=0.5):
    """x' = 0.9 x + 0.3 a + N(0, 0.3²) under a `regulator`, and the reward is -(x² + 0.1 a²)."""
    rng = np.random.default_rng(seed)
    act = regulator(gain, seed + 100)
    states = [0.5 * rng.normal(size=(envs, 1))]
    while True:
        states, actions = states[-1:], []
        for _ in range(steps):
            actions.append(act(states[-1]))
            states.append(0.9 * states[-1] + 0.3 * (actions[-1] + rng.normal(size=(envs, 1))))
        x, a = np.array(states), np.array(actions)
        yield arrays(x, -(x[:-1] ** 2 + 0.1 * a**2)[..., 0], actions=a)


def regulator_errors(values_of, gradients_of, discount=0.9):
    """The errors of action values and of their gradients, in units of the true ones' size.

    Under the usual `regulator`, V(x) = -(p x² + c).
    """
    rng = np.random.default_rng(99)
    x = 0.53 * rng.normal(size=(2000, 1))  # This is the std at which x settles.
    a = regulator(seed=98)(x)
    p = (1 + 0.1 * 0.5**2) / (1 - discount * (0.9 - 0.3 * 0.5) ** 2)
    c = (0.1 * 0.6**2 + discount * p * 0.3**2 * (1 + 0.6**2)) / (1 - discount)
    mean = 0.9 * x + 0.3 * a
    values = -(x**2 + 0.1 * a**2 + discount * (p * (mean**2 + 0.3**2) + c))[:, 0]
    gradients = -(0.2 * a + discount * p * 0.6 * mean)
    pairs = (values_of(x, a), values), (gradients_of(x, a), gradients)
    return [np.linalg.norm(found - true) / np.linalg.norm(true) for found, true in pairs]
