# The version, and the names that follow from it. The scripts that build, check and publish a release source this.
# shellcheck shell=bash disable=SC2034

die() { printf '%s: %s\n' "${0##*/}" "$1" >&2 && exit 1; }

version=$(sed -n 's/^version = //p' "$(dirname "${BASH_SOURCE[0]}")/../setup.cfg")
# Python, Helm and image tags spell anything else, such as a release candidate, in different ways.
[[ $version =~ ^(0|[1-9][0-9]*)(\.(0|[1-9][0-9]*)){2}$ ]] ||
    die "the version in setup.cfg is '$version'; give it the form MAJOR.MINOR.PATCH"
[[ ${RELEASE_TAG:-v$version} == "v$version" ]] ||
    die "the tag is $RELEASE_TAG, but setup.cfg has the version $version; correct one of them"

# GitHub allows capitals in a repository's name, and registries do not.
repository=$(tr '[:upper:]' '[:lower:]' <<<"${IMAGE_REPOSITORY:-gpuplug}")
[[ $repository =~ ^([a-z0-9][a-z0-9.-]*(:[0-9]+)?/)?[a-z0-9][a-z0-9._-]*(/[a-z0-9][a-z0-9._-]*)*$ ]] ||
    die "IMAGE_REPOSITORY is '$IMAGE_REPOSITORY'; give it the form [HOST[:PORT]/]PATH, without a tag"

image=$repository:$version
wheel=gpuplug-$version-py3-none-any.whl
chart=gpuplug-$version.tgz
image_archive() { echo "gpuplug-$version-image-$1.tar"; } # ARCHITECTURE
