"""The training step and loop, evaluation, and the sharding of episodes over devices."""
