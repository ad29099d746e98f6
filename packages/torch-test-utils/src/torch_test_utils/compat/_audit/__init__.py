"""``torch-compat gates``: lists a project's version-dependent skips and xfails, and finds those no longer needed."""
