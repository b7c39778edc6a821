name: test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  # Lint, the GPU kernels' PTX, and NEON under QEMU.
  everything:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    steps:
      - uses: actions/checkout@v4
      - run: .ci/run

  systems:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, ubuntu-24.04-arm, macos-latest, windows-latest]
        python: ["3.13"]
        include:
          - os: ubuntu-latest
            python: "3.11"
            pins: -c tools/oldest.txt
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: pip install ${{ matrix.pins }} -e ".[moshi]" hypothesis pytest pytest-xdist
      - run: numbamm info
      # The CUDA compiler and MPI have no wheels for some of these systems.
      - run: >
          pytest -q -n auto --ignore tests/gpu --ignore tests/ptx --ignore numbamm/gpu
          --ignore tests/compression/test_allreduce.py
          -k "not gpu.md and not compression.md"
