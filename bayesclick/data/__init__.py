"""From files and tables to validated logs of pages."""
