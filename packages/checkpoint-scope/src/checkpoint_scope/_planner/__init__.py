"""`fit`: finding the cheapest way to run a step within a memory budget.

docs/internals/planner.md gives the route through these files, and defines the terms that they use: block, rule, trial,
moment, cut, layout and lesson.
"""
