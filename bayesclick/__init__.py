"""Bayesian click models."""
