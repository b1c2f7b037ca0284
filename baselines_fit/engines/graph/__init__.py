"""The engine that a graph library differentiates, for any network."""
