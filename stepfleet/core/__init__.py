"""Data and pure transitions. Nothing here does I/O."""
