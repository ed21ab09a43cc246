"""Published experiments that can be run again: their data, splits, baselines and metrics."""
