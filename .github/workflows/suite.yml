# Runs the test suite once for each entry of the `jobs` input, which comes from `nox -s github-matrix`. Uploads the
# result files as artifacts.
name: Suite

on:
  workflow_call:
    inputs:
      jobs:
        description: A JSON list of jobs.
        type: string
        required: true
      runner:
        description: A runner label to use in place of each job's own.
        type: string
        default: ""
      device:
        type: string
        default: cpu
      torch-backend:
        description: Which torch build uv installs. "auto" follows the runner's driver.
        type: string
        default: cpu
      wheels:
        description: An artifact of wheels to test in place of a fresh build.
        type: string
        default: ""

permissions: {}

jobs:
  tests:
    name: ${{ matrix.session }} on ${{ inputs.runner || matrix.runner }}
    runs-on: ${{ inputs.runner || matrix.runner }}
    timeout-minutes: 40
    permissions:
      contents: read
    strategy:
      fail-fast: false
      matrix:
        include: ${{ fromJSON(inputs.jobs) }}
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: ./.github/actions/setup
        with:
          python: ${{ matrix.python }}
      - if: inputs.wheels
        uses: actions/download-artifact@v8
        with:
          name: ${{ inputs.wheels }}
          path: ${{ inputs.wheels }}
      - run: nox -s "$SESSION" -- --device "$DEVICE" "--torch-results=results/$SLUG.json"
        shell: bash
        env:
          SESSION: ${{ matrix.session }}
          SLUG: ${{ matrix.slug }}
          DEVICE: ${{ inputs.device }}
          UV_TORCH_BACKEND: ${{ inputs.torch-backend }}
          WHEELS_DIR: ${{ inputs.wheels }}
      - if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v7
        with:
          name: results-${{ matrix.slug }}
          path: results/
          overwrite: true
