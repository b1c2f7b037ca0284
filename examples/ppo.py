"""PPO in PyTorch, in one file, with a Critic in the place of the value network and GAE.

    python examples/ppo.py --env CartPole-v1 --total-steps 100000 --out runs/ppo
    baselines-fit show runs/ppo

It takes Box observations, and Discrete or Box actions. The lines that differ from a usual PPO
are marked "Critic". There is no value loss, and rewards need no normalising.
"""

import argparse

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical, Distribution, Independent, Normal

import baselines_fit as bf


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--env", default="CartPole-v1", help="a Gymnasium id")
    add("--out", default="runs/ppo", help="where the log goes")
    add("--seed", type=int, default=0, help="of the environments, the policy and the critic")
    add("--total-steps", type=int, default=100_000, help="over all environments")
    add("--num-envs", type=int, default=8, help="environments that step together")
    add("--num-steps", type=int, default=128, help="of each environment in a batch")
    add("--epochs", type=int, default=10, help="passes over a batch")
    add("--minibatch-size", type=int, default=128, help="rows in a step of the policy")
    add("--learning-rate", type=float, default=1e-3, help="it falls linearly to 0")
    add("--clip", type=float, default=0.2, help="PPO's limit on the probability ratio")
    return parser.parse_args()


class Policy(nn.Module):
    def __init__(self, envs: gym.vector.VectorEnv) -> None:
        super().__init__()
        space = envs.single_action_space
        self.discrete = isinstance(space, gym.spaces.Discrete)
        outputs = int(space.n) if self.discrete else space.shape[0]
        inputs = gym.spaces.flatdim(envs.single_observation_space)
        self.network = nn.Sequential(
            nn.Linear(inputs, 64),
            nn.Tanh(),
            nn.Linear(64, 64),
            nn.Tanh(),
            nn.Linear(64, outputs),
        )
        self.network[-1].weight.data *= 0.01
        self.log_std = nn.Parameter(torch.full((outputs,), -0.5))
        # The policy standardises its own inputs. Under a wrapper whose statistics drift, the steps
        # that the critic remembers would be in old units.
        self.register_buffer("mean", torch.zeros(inputs))
        self.register_buffer("std", torch.ones(inputs))

    def follow(self, observations: torch.Tensor, share: float) -> None:
        """Move the statistics towards those of a batch, less its outliers."""
        rows = observations.flatten(1)
        rows = rows.clamp(rows.quantile(0.01, dim=0), rows.quantile(0.99, dim=0))
        self.mean.lerp_(rows.mean(0), share)
        self.std.lerp_(torch.where(rows.std(0) > 0, rows.std(0), self.std), share)

    def forward(self, observations: torch.Tensor) -> Distribution:
        outputs = self.network(((observations.flatten(1) - self.mean) / self.std).clamp(-10, 10))
        if self.discrete:
            return Categorical(logits=outputs)
        return Independent(Normal(outputs, self.log_std.exp()), 1)

    @torch.no_grad()
    def log_prob(self, observations: np.ndarray, actions: np.ndarray) -> torch.Tensor:
        """Critic: with this it can learn from earlier batches too."""
        return self(torch.as_tensor(observations)).log_prob(torch.as_tensor(actions))


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)

    envs = gym.make_vec(args.env, args.num_envs, vectorization_mode="sync")
    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)
    if isinstance(envs.single_action_space, gym.spaces.Box):
        envs = gym.wrappers.vector.ClipAction(gym.wrappers.vector.RescaleAction(envs, -1, 1))
    policy = Policy(envs)
    optimizer = torch.optim.Adam(policy.parameters(), args.learning_rate, eps=1e-5)
    log = bf.TabularLogger(args.out)
    log.log_variant(vars(args))
    critic = bf.Critic(envs, seed=args.seed, logger=log)  # Critic: one for the whole run.

    shape = (args.num_steps, args.num_envs)
    observations = torch.zeros(shape + envs.single_observation_space.shape)
    next_observations = torch.zeros_like(observations)
    actions = torch.zeros(shape + envs.single_action_space.shape)
    log_probs = torch.zeros(shape)
    rewards = np.zeros(shape)
    terminated = np.zeros(shape, bool)
    truncated = np.zeros(shape, bool)

    observation = torch.as_tensor(envs.reset(seed=args.seed)[0], dtype=torch.float32)
    batch_size = args.num_steps * args.num_envs
    iterations = max(1, args.total_steps // batch_size)
    for iteration in range(iterations):
        returns = []
        for step in range(args.num_steps):
            with torch.no_grad():
                distribution = policy(observation)
                action = distribution.sample()
            observations[step] = observation
            actions[step] = action
            log_probs[step] = distribution.log_prob(action)
            following, rewards[step], terminated[step], truncated[step], info = envs.step(
                action.numpy()
            )
            observation = torch.as_tensor(following, dtype=torch.float32)
            next_observations[step] = observation
            ended = terminated[step] | truncated[step]
            if ended.any():
                returns.extend(info["episode"]["r"][ended])

        # Critic: it gives the advantages and fits. This comes before the policy changes.
        advantages = critic.update(
            observations,
            rewards,
            next_observations,
            terminated,
            truncated,
            actions=actions,
            log_prob=policy.log_prob,
        )

        batch_observations = observations.flatten(0, 1)
        batch_actions = actions.flatten(0, 1)
        batch_log_probs = log_probs.flatten()
        batch_advantages = torch.as_tensor(advantages, dtype=torch.float32).flatten()
        batch_advantages -= batch_advantages.mean()
        batch_advantages /= batch_advantages.std() + 1e-8

        optimizer.param_groups[0]["lr"] = args.learning_rate * (1 - iteration / iterations)
        for _ in range(args.epochs):
            for rows in torch.randperm(len(batch_actions)).split(args.minibatch_size):
                new_log_probs = policy(batch_observations[rows]).log_prob(batch_actions[rows])
                ratio = (new_log_probs - batch_log_probs[rows]).exp()
                clipped = ratio.clamp(1 - args.clip, 1 + args.clip)
                gain = torch.min(ratio * batch_advantages[rows], clipped * batch_advantages[rows])
                optimizer.zero_grad()
                (-gain.mean()).backward()
                nn.utils.clip_grad_norm_(policy.parameters(), 0.5)
                optimizer.step()

        policy.follow(batch_observations, share=max(1 / (iteration + 1), 0.05))

        total_steps = (iteration + 1) * batch_size
        average_return = np.mean(returns) if returns else np.nan
        log.record_tabular("Iteration", iteration)
        log.record_tabular("TotalSteps", total_steps)
        log.record_tabular("AverageReturn", average_return)
        log.dump_tabular()
        if returns:
            print(f"{total_steps:>9,} steps: return {average_return:.1f}")

    log.close()
    envs.close()


if __name__ == "__main__":
    main()
