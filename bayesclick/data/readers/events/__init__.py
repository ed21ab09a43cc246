"""Logs of separate search and click events."""
