"""The training loop, its hooks, checkpoints, and the directory of a run."""
