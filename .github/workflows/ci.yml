name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 180
    # The tests of Slurm and of several hosts need Debian, root and namespaces. The runner's own user is not root.
    container:
      image: python:3.11-bookworm
      options: --privileged --init --shm-size=2g
    env:
      CASCADE_REQUIRE_ROOT: 1  # such a test fails rather than skips
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-node@v4
        with:
          node-version: 20
      - uses: mamba-org/setup-micromamba@v2
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: bash .ci/run ${{ github.event_name == 'push' && '--all' || '' }}
