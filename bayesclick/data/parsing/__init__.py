"""From a table's columns to the checked arrays of a log."""
