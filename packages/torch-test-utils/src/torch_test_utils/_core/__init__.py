"""What the pytest plugin and the commands share. Nothing here imports torch or pytest."""
