"""``torch-compat gates``: list the gates, and find those that can go."""
