"""One walk over a file, which lists its uses of torch and the expressions that may be version checks.

This is the only code that visits every node of every file, so it does little at each. It keeps track of the file's own
variables and their types. It asks `_names` about anything that comes from another module.

- `records` defines what the walk finds, and `bindings` what it knows of each variable on the way.
- `expressions`, `annotations` and `statements` are the walk itself. Each extends the class of the one before.
- `lookups` holds the walk's questions to `_names` and to the database.
"""
