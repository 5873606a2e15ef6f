# Builds a manylinux wheel for each Python. For a tag, it attaches them to a draft release.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheel:
    runs-on: ubuntu-24.04
    container: pytorch/manylinux2_28-builder:cuda13.0
    timeout-minutes: 120
    strategy:
      matrix:
        python: ["311", "312", "313", "314"]
    env:
      PYTHON: /opt/python/cp${{ matrix.python }}-cp${{ matrix.python }}/bin/python
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: make wheel WHEEL_PLATFORM=manylinux_2_28_x86_64
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.python }}
          path: dist/*.whl
          if-no-files-found: error

  # In an image with no compiler and no CUDA toolkit.
  try:
    needs: wheel
    runs-on: ubuntu-24.04
    container: python:${{ matrix.python.version }}-slim
    timeout-minutes: 30
    strategy:
      matrix:
        python:
          - { tag: "311", version: "3.11" }
          - { tag: "312", version: "3.12" }
          - { tag: "313", version: "3.13" }
          - { tag: "314", version: "3.14" }
    steps:
      - uses: actions/download-artifact@v5
        with:
          name: wheel-${{ matrix.python.tag }}
      - run: pip install --no-cache-dir ./*.whl
      - run: inphase doctor | grep "with kernels for CUDA"
      - run: inphase demo

  draft:
    if: github.ref_type == 'tag'
    needs: try
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v5
        with:
          merge-multiple: true
      - run: gh release create "$GITHUB_REF_NAME" ./*.whl --draft --verify-tag --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
