"""Writes a run's log."""
