"""A chunk's expected log-likelihood, with its gradient and curvature."""
