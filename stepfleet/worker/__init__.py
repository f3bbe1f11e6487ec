"""The step, and the loops that run it on a fleet."""
