name: CI
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
jobs:
  ci:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      # Two CUDA builds of torch need more room than a runner has free.
      - run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: bash .ci/run
