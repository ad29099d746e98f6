"""Turns the uses of torch and the version checks in one file into findings.

Each rule is one module with a function `check`. A rule first asks the database whether some release would fail at a
place, and only then asks `_guards` which releases reach it. `checker` lists the rules and runs them. `sheet` holds a
file's analyses and findings, and `wording` holds the phrases that the rules' messages share.
"""
