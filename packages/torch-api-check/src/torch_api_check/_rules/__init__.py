"""From the uses and checks in one file to its findings.

- `checker` runs the walk of `_uses` over each file, and then the rules.
- `names` holds the rules for uses of torch, and `checks` those for version checks. They ask `_guards` about a place
  only once the database has shown that some release would fail there.
- `sheet` collects what the rules find, and `wording` holds the phrases that they share with the other commands.
"""
