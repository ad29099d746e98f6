"""Benchmarks that compare checkpoint-scope with no checkpointing and with other checkpointing libraries."""
