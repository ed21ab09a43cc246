"""Experiments that can be run again: simulators whose truth is known, and published studies."""
