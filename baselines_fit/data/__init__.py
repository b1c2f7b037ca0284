"""Steps of experience: batches, paths, their returns and advantages, and rollout files."""
