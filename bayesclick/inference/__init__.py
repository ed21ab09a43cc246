"""The guide and the one loop that fits it. Nothing here knows a model by name."""
