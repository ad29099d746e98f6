"""From the uses and checks in one file to its findings.

Each rule is one file with one function. It asks `_guards` about a place only once the database has shown that some
release would fail there. `checker` lists the rules and runs them, `sheet` is what they read and write, and `wording`
holds the phrases that they share.
"""
