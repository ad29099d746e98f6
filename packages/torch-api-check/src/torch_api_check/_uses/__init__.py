"""Lists a file's uses of torch, and the expressions that may be version checks, in one walk over its syntax tree.

This is the only code that visits every node of every file, so it does little at each node. It tracks the file's own
variables and their types, and asks `_names` about anything that comes from another module.

- `records` defines the results. `bindings` holds what is known about each variable during the walk.
- `expressions`, `annotations` and `statements` hold the visitors. Each module's class extends the previous one's.
- `keywords` reads the keywords that a call passes with ``**``.
- `lookups` queries `_names` and the database of torch releases for the visitors.
"""
