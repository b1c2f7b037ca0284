"""Engines: sums of a loss and its gradient over rows."""
