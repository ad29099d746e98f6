"""From one parsed file to its findings.

- `bindings` tracks which variables stand for something of torch's.
- `uses` walks the file once. It lists the uses of torch, and the expressions that may be version checks.
- `names` and `checks` hold the rules for those two lists. They ask `_guards` about a place only once the database has
  shown that some release would fail there.
- `sheet` collects what the rules find, and `wording` holds the phrases that they share with the other commands.
"""
