# Tests every torch minor and the nightly build, daily. Known torch bugs are marked as strict expected failures, so this
# run fails when torch fixes a bug as well as when it breaks something.
name: Upstream

on:
  schedule:
    - cron: "43 13 * * *"
  workflow_dispatch:

permissions: {}

jobs:
  matrix:
    name: Job lists
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      contents: read
    outputs:
      upstream: ${{ steps.lists.outputs.upstream }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - id: lists
        run: nox -s github-matrix >> "$GITHUB_OUTPUT"

  api-database:
    name: torch-api knows the newest torch
    runs-on: ubuntu-latest
    timeout-minutes: 10
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: nox -s api-database

  suite:
    needs: matrix
    uses: ./.github/workflows/suite.yml
    permissions:
      contents: read
    with:
      jobs: ${{ needs.matrix.outputs.upstream }}

  ops:
    name: Every op in a scope, part ${{ matrix.part }}
    runs-on: ubuntu-latest
    timeout-minutes: 90
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        part: [1, 2, 3, 4]
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: nox -s ops -- --part "$PART" 4
        env:
          PART: ${{ matrix.part }}
          UV_TORCH_BACKEND: cpu

  report:
    needs: suite
    if: ${{ !cancelled() }}
    uses: ./.github/workflows/report.yml
    permissions:
      contents: read
