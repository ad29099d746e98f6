"""The database of each torch release's API, and the queries on it."""
