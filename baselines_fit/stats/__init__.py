"""Means and variances."""
