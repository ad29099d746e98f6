"""Benchmarks of `checkpoint_scope.fit`: the memory and extra work of its plans, and the time that planning takes."""
