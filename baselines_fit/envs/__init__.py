"""Environments: their spaces, wrappers and masks, and the collector that steps them."""
