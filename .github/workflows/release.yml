# Builds the wheels on Linux, tests each on the real system that it is for, and drafts a release
# with them when a version is tagged.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ubuntu-24.04
    strategy:
      matrix:
        target: [windows, linux, linux-arm, macos-arm, macos]
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: make wheels TARGETS=${{ matrix.target }}
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.target }}
          path: dist/*.whl

  models:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make .venv/dev-installed
      - run: .venv/bin/python tests/wheel/prepare.py build/models
      - uses: actions/upload-artifact@v4
        with:
          name: models
          path: build/models

  test:
    needs: [wheels, models]
    strategy:
      fail-fast: false
      matrix:
        system: [windows-2025, ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel]
        python: ["3.11", "3.12", "3.14"]
    runs-on: ${{ matrix.system }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          pattern: wheels-*
          merge-multiple: true
          path: dist
      - uses: actions/download-artifact@v4
        with:
          name: models
          path: build/models
      # The first takes Forerun from dist/ alone, and the second adds what that requires.
      - run: python -m pip install --no-index --no-deps --find-links dist forerun
      - run: python -m pip install "forerun[cuda]" openai pytest
      - run: python -m pytest --confcutdir=tests/wheel tests/wheel
        env:
          FORERUN_TEST_MODELS: build/models

  from-source:
    needs: models
    strategy:
      fail-fast: false
      matrix:
        system: [windows-2025, ubuntu-24.04, macos-15]
    runs-on: ${{ matrix.system }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: python -m pip install . pytest
      - uses: actions/download-artifact@v4
        with:
          name: models
          path: build/models
      - run: python -m pytest --confcutdir=tests/wheel tests/wheel/test_bits.py
        env:
          FORERUN_TEST_MODELS: build/models

  release:
    if: github.ref_type == 'tag'
    needs: [test, from-source]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          pattern: wheels-*
          merge-multiple: true
          path: dist
      - run: gh release create "$GITHUB_REF_NAME" dist/*.whl --draft --repo "$GITHUB_REPOSITORY"
        env:
          GH_TOKEN: ${{ github.token }}
