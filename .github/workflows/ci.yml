name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        part: [fast, slow, exhaustive, newest]
    steps:
      - uses: actions/checkout@v4
      # The last is the default, and .ci/run also tries the newest.
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.13
            3.11
      - run: .ci/run ${{ matrix.part }}
