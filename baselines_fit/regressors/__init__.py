"""The fit: screening rows, batches, the objective, rollback and failure records."""
