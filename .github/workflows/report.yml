# Merges this run's result files into the job summary and an HTML page.
name: Report

on:
  workflow_call:

permissions: {}

jobs:
  report:
    name: Compatibility report
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - uses: actions/download-artifact@v8
        with:
          pattern: results-*
          path: results
          merge-multiple: true
      - run: nox -s report -- results --markdown "$GITHUB_STEP_SUMMARY" --html compatibility.html
      - uses: actions/upload-artifact@v7
        with:
          name: compatibility
          path: compatibility.html
          overwrite: true
