"""``torch-compat report``: merge the results of many runs into one page."""
