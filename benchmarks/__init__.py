"""Benchmarks and the demo. They are run from a clone and never shipped."""
