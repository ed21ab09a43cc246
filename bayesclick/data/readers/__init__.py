"""One reader a format, and the helpers that they share."""
