"""One self-contained HTML page about a posterior, for readers outside the team."""
