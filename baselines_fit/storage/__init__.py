"""What keeps stored models and runs readable as their formats grow."""
