"""The implementation of `fit`, which chooses the ops to recompute so that a training step meets a memory budget.

docs/internals/planner.md says in which order to read these files. It also defines the terms that their names use:
block, rule, trial, moment, cut, layout and lesson.
"""
