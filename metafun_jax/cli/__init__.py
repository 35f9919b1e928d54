"""The `metafun` command. Each command module has OPTIONS and `run`, and imports JAX late."""
