"""The run directory: its record, lock, checkpoints and metrics."""
