#!/usr/bin/env bash
# Pushes the image archives that dist.sh built on amd64 and on arm64, and joins them under the version's tag.
# Takes the same variables as dist.sh. Log in to the registry first.
set -euo pipefail
top=$(realpath "$(dirname "$0")/..")
out=$(realpath -m "${DIST:-$top/dist}")
# shellcheck source=scripts/release-names.sh
source "$top/scripts/release-names.sh"
architectures=(amd64 arm64)

# Docker would send a name without a host to its own default registry.
[[ $repository == */* && ${repository%%/*} == *[.:]* ]] ||
    die "IMAGE_REPOSITORY is '$repository', which names no registry; give it the form HOST/PATH"

for architecture in "${architectures[@]}"; do
    archive=$out/$(image_archive "$architecture")
    [[ -f $archive ]] || die "$archive is missing; run \`make dist\` on $architecture, and copy it here"
    [[ $(docker load --quiet --input "$archive") == *"Loaded image: $image" ]] ||
        die "$archive does not hold $image; build it with the same IMAGE_REPOSITORY"
    docker tag "$image" "$image-$architecture"
done
for architecture in "${architectures[@]}"; do docker push --quiet "$image-$architecture"; done
docker buildx imagetools create --tag "$image" "${architectures[@]/#/$image-}"
