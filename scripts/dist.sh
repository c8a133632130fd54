#!/usr/bin/env bash
# Builds the wheel, the chart package and the image archive, all with the version in setup.cfg.
# Usage: dist.sh [wheel|chart|image]...   (without an argument, all three)
#
#   DIST               the folder for them (default: dist)
#   IMAGE_REPOSITORY   the image's name without a tag, which the packaged chart defaults to (default: gpuplug)
#   PYTHON             an interpreter with pip (default: python3)
set -euo pipefail
top=$(realpath "$(dirname "$0")/..")
out=$(realpath -m "${DIST:-$top/dist}")
# shellcheck source=scripts/release-names.sh
source "$top/scripts/release-names.sh"
python=${PYTHON:-python3}

need() { command -v "$1" >/dev/null || die "$1 is not on PATH; install it"; }

build_wheel() { # From a copy, so that nothing in an old build/ gets into it.
    mkdir "$scratch/source"
    cp -R "$top"/{setup.cfg,pyproject.toml,README.md,csvdiscovery,deviceplugin} "$scratch/source"
    "$python" -m pip wheel --quiet --no-deps --wheel-dir "$out" "$scratch/source"
    echo "$out/$wheel"
}

build_chart() { # With sed, which keeps the comments that `helm show values` prints.
    local values=$scratch/chart/values.yaml
    cp -R "$top/manifests/helm/gpuplug" "$scratch/chart"
    sed -i.old -e "/^image:/,/^[a-z]/ s|^  repository: .*|  repository: \"$repository\"|" \
        -e "/^image:/,/^[a-z]/ s|^  tag: .*|  tag: \"$version\"|" "$values"
    [[ $(diff "$values.old" "$values" | grep -c '^>') == 2 ]] ||
        die "the chart's values.yaml has no lines for image.repository and image.tag; adapt scripts/dist.sh"
    rm "$values.old"
    helm package "$scratch/chart" --version "$version" --app-version "$version" --destination "$out" >/dev/null
    echo "$out/$chart"
}

build_image() {
    local archive
    docker build --tag "$image" --label "org.opencontainers.image.version=$version" "$top" >&2
    archive=$out/$(image_archive "$(docker image inspect --format '{{.Architecture}}' "$image")")
    docker save "$image" >"$archive" # with --output, only its owner could read it
    echo "$archive"
}

(($#)) || set -- wheel chart image
for part; do
    case $part in
        wheel) need "$python" ;;
        chart) need helm ;;
        image)
            need docker
            docker info >/dev/null 2>&1 || die "Docker does not answer; start it, and join the group docker or use sudo"
            ;;
        *) die "cannot build $part; allowed: wheel, chart, image" ;;
    esac
done
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
mkdir -p "$out"
for part; do "build_$part"; done
