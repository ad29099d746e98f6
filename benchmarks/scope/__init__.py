"""checkpoint-scope against no checkpointing and against its peers."""
