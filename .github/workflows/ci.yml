name: CI

on:
  push:
    branches: [main]
  pull_request:
  merge_group:

permissions: {}

# GitHub cancels older runs in the same concurrency group. So the runs of one pull request share a group, and every
# other run gets a group of its own.
concurrency:
  group: ci-${{ github.event.pull_request.number || github.run_id }}
  cancel-in-progress: true

jobs:
  matrix:
    name: Job lists
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      contents: read
    outputs:
      cpu: ${{ steps.lists.outputs.cpu }}
      cuda: ${{ steps.lists.outputs.cuda }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - id: lists
        run: nox -s github-matrix >> "$GITHUB_OUTPUT"

  checks:
    name: ${{ matrix.session }}
    runs-on: ubuntu-latest
    timeout-minutes: 20
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        session: [lint, docs, packaging, release]
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
          fetch-depth: 0 # the API check needs the release tags
      - uses: ./.github/actions/setup
      - run: nox -s "$SESSION"
        env:
          SESSION: ${{ matrix.session }}
          UV_TORCH_BACKEND: cpu

  cpu:
    needs: matrix
    uses: ./.github/workflows/suite.yml
    permissions:
      contents: read
    with:
      jobs: ${{ needs.matrix.outputs.cpu }}

  cuda:
    needs: matrix
    # Skip this job if no CUDA runner is configured, because it would stay queued for ever. Also skip it for a pull
    # request from a fork, whose code must not run on that runner.
    if: >-
      vars.CUDA_RUNNER != ''
      && (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository)
    uses: ./.github/workflows/suite.yml
    permissions:
      contents: read
    with:
      jobs: ${{ needs.matrix.outputs.cuda }}
      runner: ${{ vars.CUDA_RUNNER }}
      device: cuda
      torch-backend: auto

  report:
    needs: [cpu, cuda]
    if: ${{ !cancelled() }}
    uses: ./.github/workflows/report.yml
    permissions:
      contents: read

  passed:
    name: All checks passed
    needs: [matrix, checks, cpu, cuda, report]
    if: always()
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - run: nox -s github-verdict
        env:
          NEEDS: ${{ toJSON(needs) }}
