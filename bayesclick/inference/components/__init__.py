"""Terms with a fitter of their own: factors and networks."""
