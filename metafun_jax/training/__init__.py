"""The training step and loop, and what a running job reports."""
