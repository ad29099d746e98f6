- id: torch-api
  name: torch-api
  description: Find what breaks on a PyTorch release that the project supports
  entry: torch-api check
  language: python
  # pre-commit installs the root of this repository, which is empty, and then these.
  additional_dependencies: [./packages/torch-api-check]
  types_or: [python, jupyter, c++, cuda]
  require_serial: true
