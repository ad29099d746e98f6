"""``torch-compat suggest``: turns test results into edits of the registry, the TOML file of known failures.

Each entry of the registry is a *gate*: a rule that skips or xfails certain tests on certain torch releases. A *setup*
is one combination of torch release, Python version, platform and device. The modules work in this order:

- `staleness` refuses results that come from different versions of the project's source.
- `evidence` records each test's outcome in each setup. `extent` tracks which tests the runs left out, and `lookup`
  finds the tests that a pattern matches.
- `plan` calls `revisions` to correct the existing gates, and then `additions` to add gates for the remaining failures.
  Both use `scopes` to choose a gate's versions, `cover` to choose its test patterns, and `failures` to decide whether a
  gate would expect a recorded failure.
- `boundaries` asks torch-api-check which releases lack a torch name that the project's code uses.
- With ``--narrow``, `narrowing` runs the tests on untested releases, and makes a new plan with those results.
- `wording` describes the plan to the user, and `editing` writes it to the file. Both format TOML with `spelling`.
"""
