"""Which torch versions reach a place in the source.

A *guard* is any code that keeps some versions away from a place: a condition, an early return, a ``try``, a skip
marker. Guards are not matched against patterns. A small interpreter works each one out for each version, following the
project's own constants and helpers. It runs only operations on strings, numbers, containers and version objects.

- `values` defines what the interpreter computes with, and `operations` and `library` what it can do with that.
- `machine`, `expressions`, `variables`, `statements` and `interpreter` are its layers. Each extends the class of the
  one before. Together they evaluate something for one version, which the code calls a *point*.
- `conditions` repeats that for every point, and so turns a condition into sets of points.
- `reach` applies the guards between the top of a file and a place. `callers` adds those of callers and importers.

All of it works on demand, so code that has no use of torch in doubt costs nothing.
"""
