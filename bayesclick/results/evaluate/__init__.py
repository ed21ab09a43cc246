"""Scores, checks and comparisons on held-out pages."""
