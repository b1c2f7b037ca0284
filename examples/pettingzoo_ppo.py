"""PPO for several agents: one PyTorch policy that they share, and a central `Critic`.

The policy sees one agent's observation. The critic sees the whole state beside it, which takes the
other agents' doings out of the advantages' noise. It needs ``pip install mpe2 torch``.
"""

import argparse

import numpy as np
import torch
from mpe2 import simple_spread_v4

import baselines_fit as bf

STEPS = 1000
EPOCHS = 5
MINIBATCHES = 8
CLIP = 0.2


def by_agent(env, values):
    return np.array([values[agent] for agent in env.possible_agents])


def central(env, observations):
    """Give each agent's row the whole state too."""
    return np.hstack([observations, np.tile(env.state(), (len(observations), 1))])


def collect(env, policy, observations):
    """Return columns with the axes (steps, agents), and the observations to go on from."""
    steps = []
    for _ in range(STEPS):
        with torch.no_grad():
            actions = policy(observations).sample().numpy()
        states = central(env, observations)
        *results, _ = env.step(dict(zip(env.possible_agents, actions, strict=True)))
        following, rewards, terminated, truncated = (by_agent(env, each) for each in results)
        step = states, rewards, central(env, following), terminated, truncated
        steps.append((observations, actions, *step))
        # All agents end together here. If some may end early, pass `valid` to the critic.
        observations = following if env.agents else by_agent(env, env.reset()[0])
    return map(np.array, zip(*steps, strict=True)), observations


def improve(policy, optimizer, observations, actions, advantages):
    observations = observations.reshape(actions.size, -1)
    actions = torch.as_tensor(actions.ravel())
    advantages = torch.as_tensor((advantages - advantages.mean()) / advantages.std()).ravel()
    with torch.no_grad():
        before = policy(observations).log_prob(actions)
    for _ in range(EPOCHS):
        for rows in torch.randperm(len(actions)).chunk(MINIBATCHES):
            ratio = (policy(observations[rows]).log_prob(actions[rows]) - before[rows]).exp()
            gains = ratio * advantages[rows], ratio.clamp(1 - CLIP, 1 + CLIP) * advantages[rows]
            optimizer.zero_grad()
            (-torch.minimum(*gains).mean()).backward()
            optimizer.step()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iterations", type=int, default=100)
    parser.add_argument("--out", default="runs/pettingzoo")
    options = parser.parse_args()

    torch.manual_seed(0)
    torch.set_num_threads(1)
    env = simple_spread_v4.parallel_env()
    observations = by_agent(env, env.reset(seed=0)[0])
    network = torch.nn.Sequential(
        torch.nn.Linear(observations.shape[1], 64),
        torch.nn.Tanh(),
        torch.nn.Linear(64, 64),
        torch.nn.Tanh(),
        torch.nn.Linear(64, env.action_space(env.agents[0]).n),
    )
    optimizer = torch.optim.Adam(network.parameters(), 1e-3)

    def policy(rows):
        return torch.distributions.Categorical(logits=network(torch.as_tensor(rows)))

    with bf.TabularLogger(options.out) as log:
        # To the critic, each agent is one environment of a vector that is reset by hand.
        width = central(env, observations).shape[1]
        critic = bf.Critic(width, discount=0.95, autoreset_mode="Disabled", seed=0, logger=log)
        for iteration in range(options.iterations):
            (seen, actions, *steps), observations = collect(env, policy, observations)
            improve(policy, optimizer, seen, actions, critic.update(*steps))
            _, rewards, _, terminated, truncated = steps
            log.record_tabular("TotalSteps", (iteration + 1) * STEPS)
            log.record_tabular("AverageReturn", rewards.sum() / (terminated | truncated).sum())
            log.dump_tabular()


if __name__ == "__main__":
    main()
