"""What a fit gives the user: the `Posterior`, its tables, pictures and files."""
