"""``torch-compat suggest``: turn the results of many runs into changes to the registry.

The steps, in order:

- `evidence` reduces the runs to what each test did in each setup.
- `revisions` corrects the gates that the registry has, and `additions` covers the failures that are left. They use
  `scopes` to say where a gate applies and `cover` to say which tests it selects. `plan` runs the two.
  `failures` judges a recorded failure as the plugin would, and `chance` recognises the flaky ones.
- `narrowing` tries untested releases, if asked to, and plans again with those runs as further evidence.
- `wording` describes the plan, and `editing` writes it to the file. `spelling` gives both their TOML.
"""
