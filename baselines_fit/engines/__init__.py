"""Engines: the outputs and the gradients of networks."""
