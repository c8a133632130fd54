# Tests every change on amd64 and arm64, and publishes a tag such as v1.2.3. See docs/dev/releasing.md.
name: release

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

env:
  # Without the variable REGISTRY, the image can be built but not published.
  IMAGE_REPOSITORY: ${{ vars.REGISTRY && format('{0}/{1}', vars.REGISTRY, github.repository) || '' }}
  RELEASE_TAG: ${{ github.ref_type == 'tag' && github.ref_name || '' }}

jobs:
  build:
    strategy:
      fail-fast: false
      matrix:
        include:
          - {architecture: amd64, runner: ubuntu-24.04}
          - {architecture: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # the compatibility tests run the last release from the history
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11" # the image's
      - run: make dist check-dist
      - run: make lint test test-deploy
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.architecture }}
          path: dist
          retention-days: 7

  publish:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    permissions:
      contents: write # the release, with the wheel and the chart
      packages: write # the image, if the registry is GitHub's
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # The wheel and the chart suit both architectures, so those of one build are enough.
      - uses: actions/download-artifact@v5
        with: {name: arm64, path: dist}
      - uses: actions/download-artifact@v5
        with: {name: amd64, path: dist}
      - name: Log in to the registry
        env:
          REGISTRY: ${{ vars.REGISTRY }}
          LOGIN: ${{ vars.REGISTRY_USER || github.actor }}
          # This job's token can write to the repository, so it goes to a registry only on request.
          PASSWORD: ${{ vars.REGISTRY_USE_GITHUB_TOKEN == 'true' && github.token || secrets.REGISTRY_PASSWORD }}
        run: |
          : "${REGISTRY:?set this repository variable to the host of a registry}"
          : "${PASSWORD:?set the secret REGISTRY_PASSWORD, or the variable REGISTRY_USE_GITHUB_TOKEN to true}"
          docker login --username "$LOGIN" --password-stdin "$REGISTRY" <<<"$PASSWORD"
      - run: scripts/publish-image.sh
      - name: Publish the wheel and the chart
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$RELEASE_TAG" --verify-tag --generate-notes dist/*.whl dist/*.tgz
