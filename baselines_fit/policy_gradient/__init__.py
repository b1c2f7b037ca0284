"""A complete trainer: policies, a sampler, TRPO and vanilla policy gradient."""
