# Tests every change. On a tag, also builds the binaries with Nix and publishes them to the Hub.
# Publishing needs the variable HUB_REPO_ID and the secret HF_TOKEN in the environment `hub`.
name: Test and release

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run

  variants:
    if: github.ref_type == 'tag'
    runs-on: ubuntu-24.04
    outputs:
      names: ${{ steps.list.outputs.names }}
    steps:
      - uses: actions/checkout@v4
      - name: Require a lock file
        run: python3 scripts/check_release.py
      - uses: cachix/install-nix-action@v31
      - name: List the variants for both CPUs
        id: list
        run: |
          names=$(nix eval --no-update-lock-file --json .#packages --apply '
            all: builtins.concatMap (system: builtins.attrNames (all.${system}.redistributable or { }))
              [ "x86_64-linux" "aarch64-linux" ]')
          python3 scripts/check_release.py --offered "$names"
          echo "names=$names" >> "$GITHUB_OUTPUT"

  # Each variant brings its own torch and CUDA toolkit, and a runner promises only 14 GB of disk.
  build:
    needs: [test, variants]
    strategy:
      matrix:
        variant: ${{ fromJSON(needs.variants.outputs.names) }}
    runs-on: ${{ contains(matrix.variant, 'aarch64') && 'ubuntu-24.04-arm' || 'ubuntu-24.04' }}
    timeout-minutes: 360
    steps:
      - name: Free the disk of preinstalled toolchains
        run: |
          sudo rm -rf /opt/hostedtoolcache /usr/local/.ghcup /usr/local/lib/android \
            /usr/share/dotnet /usr/share/swift
          df -h /
      - uses: actions/checkout@v4
      - uses: cachix/install-nix-action@v31
      # Hugging Face's binary cache, without which Nix builds the builder's dependencies too.
      - uses: cachix/cachix-action@v16
        with:
          name: huggingface
      # Nix stops if flake.lock does not match flake.nix, rather than taking a newer kernel-builder.
      - run: nix build --no-update-lock-file --print-build-logs --max-jobs 1 ".#redistributable.\"$VARIANT\""
        env:
          VARIANT: ${{ matrix.variant }}
      - name: Copy the variant out of the Nix store
        run: cp --recursive --dereference --no-preserve=mode result/ variants
      - uses: actions/upload-artifact@v4
        with:
          name: variants-${{ matrix.variant }}
          path: variants
          if-no-files-found: error

  publish:
    needs: build
    runs-on: ubuntu-24.04
    environment: hub
    concurrency: publish
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/download-artifact@v4
        with:
          pattern: variants-*
          merge-multiple: true
          path: build
      - name: Require a binary for each CPU
        run: python scripts/check_release.py --built build
      - run: pip install ".[publish]"
      - run: python scripts/publish.py "$HUB_REPO_ID" --variants build
        env:
          HUB_REPO_ID: ${{ vars.HUB_REPO_ID }}
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
