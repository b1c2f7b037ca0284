"""Trajectories: returns, observation spaces and rollout files."""
