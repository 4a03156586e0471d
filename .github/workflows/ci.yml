# Runs every stage of .ci/run. Stages that share a build share a job.
name: ci

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ci-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        stages:
          - lint
          - tests slow_tests
          - amd
          - conversions real_model clients
    name: ${{ matrix.stages }}
    runs-on: ubuntu-24.04
    # .ci/run installs Debian's packages, as root.
    container: rust:1.95.0-bookworm
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - name: Install what the image lacks
        run: |
          apt-get update -qq
          apt-get install -qq -y python3-venv
          rustup component add clippy rustfmt
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
          post-cleanup: none
      - uses: Swatinem/rust-cache@v2
        with:
          key: ${{ strategy.job-index }}
      - run: .ci/run ${{ matrix.stages }}
