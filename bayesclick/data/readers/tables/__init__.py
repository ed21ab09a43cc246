"""Logs that are tables: delimited text, Parquet and JSON Lines."""
