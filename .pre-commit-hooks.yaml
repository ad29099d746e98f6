- id: torch-api
  name: torch-api
  description: Find what breaks on a PyTorch release that the project supports
  entry: packages/torch-api-check/pre_commit_hook.py
  language: script
  types_or: [python, jupyter]
  require_serial: true
