"""The session formats of the public click logs."""
