"""Reads runs, says what went wrong in them, and compares and plots them."""
