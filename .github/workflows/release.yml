# A tag such as v0.1.0 drafts a release with an archive and a wheel for each platform. Nothing goes to a registry.
name: release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: linux-x86_64, os: ubuntu-24.04 }
          # Nobody has run dacapo's tests on these, and their archives say so.
          - { name: linux-aarch64-untested, os: ubuntu-24.04-arm }
          - { name: macos-aarch64-untested, os: macos-15 }
          - { name: windows-x86_64-untested, os: windows-2025 }
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.os }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: PyO3/maturin-action@v1
        with:
          rust-toolchain: "1.95.0"
          manylinux: "2_28"
          args: --release --out wheels
      - name: Install the wheel and run a model
        run: |
          pip install --no-index --find-links wheels dacapo
          if [[ $GITHUB_REF_TYPE == tag ]]; then [[ $(dacapo --version) == "dacapo ${GITHUB_REF_NAME#v}" ]]; fi
          dacapo devices
          dacapo ops test -b CPU --small
          dacapo logits -m testdata/fixtures/llama.gguf --tokens testdata/fixtures/llama.json -o logits.npy
      - name: Archive the wheel's binary
        env:
          NAME: dacapo-${{ matrix.name }}
        run: |
          mkdir -p dist "$NAME/completions"
          python -m zipfile -e wheels/*.whl unpacked
          install unpacked/*.data/scripts/dacapo* "$NAME"
          cp -R README.md LICENSE docs "$NAME"
          for shell in bash zsh fish powershell; do dacapo completions $shell >"$NAME/completions/$shell"; done
          tar -czf "dist/$NAME.tar.gz" "$NAME"
          cp wheels/*.whl dist
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.name }}
          path: dist

  draft:
    needs: build
    # A failure on an untested platform only leaves its files out.
    if: ${{ !cancelled() && github.ref_type == 'tag' }}
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}
        run: |
          test -f dacapo-linux-x86_64.tar.gz
          sha256sum dacapo-* >SHA256SUMS
          gh release create "$GITHUB_REF_NAME" --draft --verify-tag dacapo-* SHA256SUMS \
            --notes "Only Linux on x86-64 is tested. The other archives and wheels have passed a smoke test, no more."
