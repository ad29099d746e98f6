name: Set up nox
description: Install one Python and nox. Each nox session installs the rest.
inputs:
  python:
    description: The Python version.
    default: "3.13"
runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python }}
    - run: python -m pip install -r tools/requirements/nox.txt
      shell: bash
