# Builds once, tests those wheels, then publishes the same files. To resume, re-run the failed job.
name: Release

on:
  workflow_dispatch:
    inputs:
      repository:
        description: Where to publish
        type: choice
        options: [testpypi, pypi]
      package:
        description: One package to release, changed or not. Leave empty for all that changed.
        type: string

permissions: {}

concurrency:
  group: release
  queue: max # by default, a third run would cancel the one that is waiting

jobs:
  matrix:
    name: Job lists
    runs-on: ubuntu-latest
    timeout-minutes: 5
    permissions:
      contents: read
    outputs:
      release: ${{ steps.lists.outputs.release }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
      - id: lists
        run: nox -s github-matrix >> "$GITHUB_OUTPUT"

  build:
    name: Build and check
    runs-on: ubuntu-latest
    timeout-minutes: 20
    permissions:
      contents: read
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
          fetch-depth: 0
      - uses: ./.github/actions/setup
      - run: nox -s release -- ${PACKAGE:+"$PACKAGE"}
        env:
          PACKAGE: ${{ inputs.package }}
          UV_TORCH_BACKEND: cpu
      - uses: actions/upload-artifact@v7
        with:
          name: dist
          path: dist/
          if-no-files-found: error

  suite:
    needs: [matrix, build]
    uses: ./.github/workflows/suite.yml
    permissions:
      contents: read
    with:
      jobs: ${{ needs.matrix.outputs.release }}
      wheels: dist

  publish:
    name: Publish
    needs: suite
    runs-on: ubuntu-latest
    timeout-minutes: 30
    environment: ${{ inputs.repository }}
    permissions:
      contents: read
      id-token: write # twine exchanges this OIDC token for an upload token
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
          fetch-depth: 0
      - uses: ./.github/actions/setup
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - run: nox -s release -- --prebuilt --upload --repository "$REPOSITORY"
        env:
          REPOSITORY: ${{ inputs.repository }}

  tag:
    name: Push the release tags
    needs: publish
    if: inputs.repository == 'pypi'
    runs-on: ubuntu-latest
    timeout-minutes: 15
    permissions:
      contents: write # needed to push tags; this job has no permission to publish
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: true
          fetch-depth: 0
      - uses: ./.github/actions/setup
      - uses: actions/download-artifact@v8
        with:
          name: dist
          path: dist
      - run: nox -s release -- --prebuilt --push-tags --repository pypi
