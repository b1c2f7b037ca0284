"""Small environments whose right results are known. The command finds them as environments:ID."""

import builtins
import copy
import os
import signal
from pathlib import Path
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counting(gym.Env):
    """Observes (its length, the step). A step pays its number; odd lengths end by truncation."""

    observation_space = spaces.Box(0, 1000, (2,))
    action_space = spaces.Discrete(2)

    def __init__(self, length=5):
        self.length = length

    def observe(self):
        return np.float32([self.length, self.time])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {"note": 1}

    def step(self, action):
        self.time += 1
        over, odd = self.time == self.length, self.length % 2 == 1
        return self.observe(), float(self.time), over and not odd, over and odd, {}


class Structured(Counting):
    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (4, 4, 1), np.uint8), pair=spaces.Tuple([spaces.Discrete(10)] * 2)
    )

    def observe(self):
        return {"image": np.full((4, 4, 1), self.time, np.uint8), "pair": (self.length, self.time)}


class Pictured(Counting):
    observation_space = spaces.Box(0, 255, (36, 36, 3), np.uint8)

    def observe(self):
        return self.np_random.integers(0, 256, (36, 36, 3), np.uint8)


class Unsupported(Counting):
    action_space = spaces.Dict(word=spaces.Text(3))


class Matching(gym.Env):
    """Shows a random action, and pays 1 for each part of it that is repeated. It takes 10 steps."""

    SPACES: ClassVar = {
        "discrete": spaces.Discrete(3, start=-1),
        "multidiscrete": spaces.MultiDiscrete([[2, 3], [4, 2]], np.int32, start=[[0, 5], [-2, 0]]),
        "multibinary": spaces.MultiBinary(3),
    }

    def __init__(self, kind="discrete", pay=1.0):
        self.action_space = self.observation_space = copy.deepcopy(self.SPACES[kind])
        self.pay = pay

    def show(self):
        self.shown = self.observation_space.sample()
        return self.shown

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.show(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        reward = self.pay * np.sum(action == self.shown)
        return self.show(), reward, False, False, {}


class Glitch(gym.Wrapper):
    """CartPole, with a NaN at the given steps."""

    def __init__(self, what, steps):
        super().__init__(gym.make("CartPole-v1"))
        self.what, self.steps, self.count = what, steps, 0

    def step(self, action):
        result, self.count = list(self.env.step(action)), self.count + 1
        if self.count in self.steps:
            result[self.what] = result[self.what] * np.nan
        return tuple(result)


class Constant(gym.Env):
    """The reward is always 1 and the observations are noise, so the value is 1 / (1 - γ)."""

    observation_space = spaces.Box(-np.inf, np.inf, (3,))
    action_space = spaces.Discrete(2)

    def observe(self):
        return self.np_random.standard_normal(3, np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), 1.0, False, False, {}


class Spike(gym.Wrapper):
    """Pendulum, with one reward of -1e6 at the given step."""

    def __init__(self, step):
        super().__init__(gym.make("Pendulum-v1"))
        self.steps_left = step

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.steps_left -= 1
        return observation, -1e6 if self.steps_left == 0 else reward, *rest


class Toy(gym.Env):
    """Ten steps, in which the best action is 0.5 x₀ + 0.4 x₁ of two uniform numbers.

    Each function may change a thing, given the steps that all copies with this ``clock`` have
    taken: ``state`` the numbers themselves, ``seen`` their observation, and ``paid`` the reward.
    """

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, clock=None, **changes):
        self.clock = clock or [0]
        self.changes = changes

    def changed(self, name, value):
        return self.changes[name](self.clock[0], value) if name in self.changes else value

    def observe(self):
        self.x = self.changed("state", self.np_random.uniform(-1, 1, 2))
        return np.float32(self.changed("seen", self.x))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe(), {}

    def step(self, action):
        self.clock[0] += 1
        self.time += 1
        reward = self.changed("paid", -(float(action[0] - self.x @ [0.5, 0.4]) ** 2))
        return self.observe(), reward, False, self.time == 10, {}


class Goal(gym.Env):
    """A point in a square, which gets 1 more for each of its 50 steps that ends near the goal."""

    observation_space = spaces.Box(-1, 1, (4,))
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, elsewhere=0.0):
        self.elsewhere = elsewhere

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.points = self.np_random.uniform(-1, 1, (2, 2))
        self.time = 0
        return np.float32(self.points.ravel()), {}

    def step(self, action):
        point, goal = self.points
        point[:] = np.clip(point + 0.1 * action, -1, 1)
        self.time += 1
        reward = self.elsewhere + float(np.linalg.norm(point - goal) < 0.15)
        return np.float32(self.points.ravel()), reward, False, self.time == 50, {}


class Coin(gym.Env):
    """One step, which pays ±1 by the action. Its 64 inputs are noise."""

    observation_space = spaces.Box(-np.inf, np.inf, (64,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.standard_normal(64, np.float32), {}

    def step(self, action):
        return self.np_random.standard_normal(64, np.float32), 2.0 * action - 1, True, False, {}


class Doors(gym.Env):
    """Some doors are open at each of its 5 steps, and the one with the highest number pays most.

    Nothing but the mask says which are open, and a closed one is an error.
    """

    observation_space = spaces.Box(0, 5, (1,))

    def __init__(self, sizes=4, by="info", shut_at=None):
        self.sizes = np.ravel(sizes)
        self.action_space = (
            spaces.MultiDiscrete(sizes) if np.ndim(sizes) else spaces.Discrete(sizes)
        )
        self.by, self.shut_at = by, shut_at
        if by == "method":
            self.action_masks = lambda: np.concatenate(self.open)

    def observe(self):
        self.open = [self.np_random.permutation(size) < (size + 1) // 2 for size in self.sizes]
        if self.time in (5, self.shut_at):
            self.open[-1][:] = False
        mask = tuple(self.open) if len(self.open) > 1 else self.open[0].astype(np.int8)
        return np.float32([self.time]), {"action_mask": mask} if self.by == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.observe()

    def step(self, action):
        choices = list(zip(self.open, np.ravel(action), strict=True))
        assert all(doors[choice] for doors, choice in choices), "a masked action was taken"
        reward = float(all(choice == np.flatnonzero(doors)[-1] for doors, choice in choices))
        self.time += 1
        observation, info = self.observe()
        return observation, reward, self.time == 5, False, info


class Fragile(Counting):
    """A reset fails if the folder ``trap`` has a file that is named after its seed."""

    def __init__(self, trap):
        super().__init__()
        self.trap = trap

    def reset(self, *, seed=None, options=None):
        marker = Path(self.trap, str(seed))
        if marker.exists():
            if marker.read_text() == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            raise RuntimeError("the simulator broke")
        return super().reset(seed=seed)


gym.register("Matching-v0", Matching, max_episode_steps=10)
gym.register("Constant-v0", Constant, max_episode_steps=1000)
for kind in (Counting, Structured, Pictured, Unsupported, Doors, Fragile):
    gym.register(f"{kind.__name__}-v0", kind)
gym.register("Uninstalled-v0", "no_such_package:Env")


class Breaking(Toy):
    """Raises the built-in error that $BREAK names, in its constructor or at its 50th step."""

    def __init__(self, when="step"):
        super().__init__()
        self.taken = 0
        self.raise_if(when == "init")

    def raise_if(self, is_time):
        if is_time and "BREAK" in os.environ:
            raise getattr(builtins, os.environ["BREAK"])

    def step(self, action):
        self.taken += 1
        self.raise_if(self.taken == 50)
        return super().step(action)


class Spaced(Counting):
    """Has one of some spaces that cannot be trained as they are."""

    def __init__(self, kind):
        super().__init__()
        self.kind = kind
        if kind == "actions":
            self.action_space = spaces.Discrete(10**9)
        if kind == "states":
            self.observation_space = spaces.Discrete(10**6)
        if kind == "image":
            self.observation_space = spaces.Box(0, 255, (4096, 4096, 3), np.uint8)
        if kind == "text":
            self.observation_space = spaces.Dict(
                mission=spaces.Text(9), place=Counting.observation_space
            )

    def observe(self):
        return (
            {"mission": "go", "place": super().observe()}
            if self.kind == "text"
            else super().observe()
        )


class Blind(Toy):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.nan, *rest


class Grumbling(Toy):
    def reset(self, **arguments):
        gym.logger.warn("It grumbles")
        return super().reset(**arguments)


for _kind in (Breaking, Spaced, Blind, Grumbling):
    gym.register(f"{_kind.__name__}-v0", _kind, disable_env_checker=True)


class Gusty(Toy):
    """The first input is noise of 0.01, or now and then a gust of 2 to 6 that must be met."""

    def __init__(self, share):
        super().__init__()
        self.share = share

    def observe(self):
        rng = self.np_random
        self.gust = rng.uniform(2, 6) if rng.random() < self.share else 0.0
        return np.float32([self.gust + 0.01 * rng.normal(), rng.normal()])

    def step(self, action):
        self.time += 1
        reward = -(float(action[0] - self.gust / 8) ** 2)
        return self.observe(), reward, False, self.time == 10, {}


class Risky(gym.Env):
    """Action 0 pays 0, and action 1 pays 1, less 10,000 once in 1,000 times."""

    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.float32([0]), {}

    def step(self, action):
        reward = action * (1.0 - 10_000 * (self.np_random.random() < 0.001))
        return np.float32([0]), reward, False, False, {}


class Thrifty(Toy):
    """An action from 0 to 1 only costs its size."""

    action_space = spaces.Box(0, 1, (1,))

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, -float(action[0]), *rest


class Lives(gym.Wrapper):
    """Ends an episode every second step, and resets the game only when that is over."""

    is_over = True

    def reset(self, **arguments):
        if self.is_over:
            self.observation, _ = self.env.reset(**arguments)
        return self.observation, {}

    def step(self, action):
        self.observation, reward, terminated, truncated, info = self.env.step(action)
        self.is_over = terminated or truncated
        return self.observation, reward, self.observation[1] % 2 == 0, truncated, info
