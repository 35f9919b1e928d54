"""Studies that train or score many configurations: iterations, compare and search."""
