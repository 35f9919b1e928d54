"""Figures. They take plain arrays and rows, and know nothing of models."""
