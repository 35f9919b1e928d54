"""Episodes, their samplers, preprocessing, and one module for each source of data."""
