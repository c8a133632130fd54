#!/usr/bin/env bash
# Tries what dist.sh built as a user would, and checks that all three state the same version.
# Takes the same variables as dist.sh.
set -euo pipefail
top=$(realpath "$(dirname "$0")/..")
out=$(realpath -m "${DIST:-$top/dist}")
# shellcheck source=scripts/release-names.sh
source "$top/scripts/release-names.sh"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

expect() { # WHAT WANTED FOUND
    [[ $3 == "$2" ]] || die "$1 is '$3', and should be '$2'"
    echo "ok  $1: $3"
}

"${PYTHON:-python3}" -m venv "$scratch/venv"
"$scratch/venv/bin/pip" install --quiet --constraint "$top/requirements.txt" "$out/$wheel"
expect "the wheel's version" "gpuplug, version $version" "$("$scratch/venv/bin/gpuplug" --version)"
"$scratch/venv/bin/gpuplug" demo >/dev/null
echo "ok  the wheel's demo"

for field in version appVersion; do
    expect "the chart's $field" "$version" "$(helm show chart "$out/$chart" | sed -n "s/^$field: //p")"
done
rendered=$(helm template gpuplug "$out/$chart" --namespace kube-system)
expect "the chart's image" "\"$image\"" "$(sed -n 's/^ *image: //p' <<<"$rendered" | sort -u)"

archive=$out/$(image_archive "$(docker version --format '{{.Server.Arch}}')")
expect "the archive's image" "$image" "$(docker load --quiet --input "$archive" | sed -n 's/^Loaded image: //p')"
label=$(docker image inspect --format '{{index .Config.Labels "org.opencontainers.image.version"}}' "$image")
expect "the image's label" "$version" "$label"
expect "the image's version" "gpuplug, version $version" "$(docker run --rm --network none "$image" gpuplug --version)"
docker run --rm --network none "$image" gpuplug demo >/dev/null
echo "ok  the image's demo"
