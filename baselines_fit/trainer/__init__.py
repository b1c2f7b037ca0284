"""`train` and `evaluate`, and what a run needs around its algorithm."""
