"""Every private or version-dependent torch name that the package uses.

A workaround for a torch bug cites its entry in the repository's `upstream-issues.toml`, by issue number or by name.
`torch-compat gates --source` reads those citations and says when a workaround can go.
"""
