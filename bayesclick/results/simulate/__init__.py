"""Clicks drawn from a posterior, a prior or known parameters."""
