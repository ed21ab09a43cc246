"""The optimiser that raises the ELBO."""
