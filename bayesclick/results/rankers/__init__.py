"""Judging rankings that were never shown: a new ranker's, or a better page for each query."""
