"""The loops that run a plan."""
