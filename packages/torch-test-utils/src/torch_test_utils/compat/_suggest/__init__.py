"""``torch-compat suggest``: turn the results of many runs into changes to the registry.

The steps, in order:

- `staleness` refuses runs that tested different source.
- `evidence` reduces the runs to what each test did in each setup. `extent` knows what they left out, and `lookup`
  finds the tests that a pattern selects.
- `revisions` corrects the gates that the registry has, and `additions` covers the failures that are left. They use
  `scopes` to say where a gate applies and `cover` to say which tests it selects. `plan` runs the two.
  `failures` judges a recorded failure as the plugin would.
- `boundaries` asks torch-api-check about the names that the project's library uses and a release lacks.
- `narrowing` tries untested releases, if asked to, and plans again with those runs as further evidence.
- `wording` describes the plan, and `editing` writes it to the file. `spelling` gives both their TOML.
"""
