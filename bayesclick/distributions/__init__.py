"""A page's clicks as Pyro distributions. Pure tensors: nothing here knows a model."""
