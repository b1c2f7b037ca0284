"""The baseline that is given rewards, and makes its own targets."""
