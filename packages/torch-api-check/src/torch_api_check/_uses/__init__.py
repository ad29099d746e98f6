"""One walk over a file, which lists its uses of torch and the expressions that may be version checks.

This is the only code that visits every node of every file, so it does little at each. It follows imports, assignments
and annotations, and leaves the question of which releases get to a place to `_guards`.

- `records` defines what the walk finds, and `bindings` what it knows of each variable on the way.
- `expressions`, `annotations` and `statements` are the walk itself. Each extends the class of the one before.
- `lookups` answers the questions that need the project's other files.
"""
