"""SAC with a PyTorch actor, which a QCritic trains through its gradients.

    python examples/sac.py --env Pendulum-v1 --total-steps 10000 --out runs/sac
    baselines-fit show runs/sac

It takes Box observations and actions. The lines that differ from a usual SAC are marked "QCritic".
There is no replay buffer, no target network and no value loss.
"""

import argparse
import math

import gymnasium as gym
import numpy as np
import torch
from torch import nn

import baselines_fit as bf

ROUND_STEPS = 32  # Each environment takes this many steps between updates.
MINIBATCH_ROWS = 128


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    add = parser.add_argument
    add("--env", default="Pendulum-v1", help="a Gymnasium id")
    add("--out", default="runs/sac", help="where the log goes")
    add("--seed", type=int, default=0, help="of the environments, the actor and the critic")
    add("--total-steps", type=int, default=10_000, help="over all environments")
    add("--num-envs", type=int, default=2, help="environments that step together")
    add("--actor-steps", type=int, default=16, help="after each update of the critic")
    add("--learning-rate", type=float, default=2e-3, help="of the actor")
    add("--alpha", type=float, default=0.1, help="the entropy's weight, in units of reward")
    return parser.parse_args()


class Actor(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.network = nn.Sequential(
            nn.Linear(inputs, 128),
            nn.LayerNorm(128),
            nn.ReLU(),
            nn.Linear(128, 128),
            nn.ReLU(),
            nn.Linear(128, 2 * outputs),
        )

    def forward(self, observations: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """Draw actions within ±1, and return them with their log-probabilities."""
        rows = torch.as_tensor(observations, dtype=torch.float32).flatten(1)
        mean, log_std = self.network(rows).chunk(2, dim=1)
        normal = torch.distributions.Normal(mean, log_std.clamp(-4, 1).exp())
        u = normal.rsample()
        log_slope = 2 * (math.log(2) - u - nn.functional.softplus(-2 * u))  # Of tanh.
        return u.tanh(), (normal.log_prob(u) - log_slope).sum(dim=1)


def main() -> None:
    args = parse_arguments()
    torch.manual_seed(args.seed)
    torch.set_num_threads(1)

    envs = gym.make_vec(args.env, args.num_envs, vectorization_mode="sync")
    envs = gym.wrappers.vector.RescaleAction(envs, np.float32(-1), np.float32(1))
    envs = gym.wrappers.vector.RecordEpisodeStatistics(envs)
    spaces = envs.single_observation_space, envs.single_action_space
    actor = Actor(*map(gym.spaces.flatdim, spaces))
    optimizer = torch.optim.Adam(actor.parameters(), args.learning_rate)
    log = bf.TabularLogger(args.out)
    log.log_variant(vars(args))
    critic = bf.QCritic(envs, seed=args.seed, logger=log)  # QCritic: one for the whole run.

    @torch.no_grad()
    def policy(observations: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
        """QCritic: its targets take these next actions, and add the bonus to their values."""
        actions, log_probs = actor(observations)
        return actions, -args.alpha * log_probs

    observations, _ = envs.reset(seed=args.seed)
    rounds = max(1, args.total_steps // (ROUND_STEPS * args.num_envs))
    for number in range(rounds):
        steps, returns = [], []
        for _ in range(ROUND_STEPS):
            actions = policy(observations)[0].numpy()
            following, rewards, terminated, truncated, info = envs.step(actions)
            steps.append((observations, actions, rewards, following, terminated, truncated))
            observations = following
            if "episode" in info:
                returns.extend(info["episode"]["r"][info["_episode"]])

        # QCritic: it remembers the steps, leaves out the rows of resets, and fits.
        arrays = map(np.stack, zip(*steps, strict=True))
        critic.update(*arrays, policy=policy, remaining=1 - number / rounds)

        for _ in range(args.actor_steps):
            rows = critic.sample(MINIBATCH_ROWS)
            actions, log_probs = actor(rows)
            # QCritic: the gradient of this sum in the actions is that of their values.
            slopes = torch.as_tensor(critic.gradients(rows, actions))
            loss = (args.alpha * log_probs - (slopes * actions).sum(dim=1)).mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

        if returns:
            total_steps = (number + 1) * ROUND_STEPS * args.num_envs
            log.record_tabular("TotalSteps", total_steps)
            log.record_tabular("AverageReturn", np.mean(returns))
            log.dump_tabular()
            print(f"{total_steps:>9,} steps: return {np.mean(returns):.1f}")

    log.close()
    envs.close()


if __name__ == "__main__":
    main()
