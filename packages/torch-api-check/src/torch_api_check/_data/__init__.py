"""What each torch release contains: the recorded database, and questions about it."""
