"""The critics, which are given rewards and make their own targets."""
