"""The tabular log."""
