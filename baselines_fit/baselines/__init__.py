"""Value baselines: models that fit and predict on paths."""
