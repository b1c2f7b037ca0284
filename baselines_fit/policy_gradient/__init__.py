"""A complete trainer: policies, a sampler, PPO, TRPO and VPG, evaluation and export."""
