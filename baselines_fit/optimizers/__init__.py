"""Optimisers: frozen settings that turn one state into the next."""
