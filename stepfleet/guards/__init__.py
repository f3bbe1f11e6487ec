"""Pure functions of a thread and a clock reading. Their state is in the checkpoint."""
