"""What users and sessions say about a page: its history, and whether a person made it."""
