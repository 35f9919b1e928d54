"""Scoring, intervals, and the simple rules that every score is set beside."""
