#!/usr/bin/env bash
# Runs gpuplug under a real systemd on cgroup v2, in a QEMU guest. Only the GPUs are simulated.
# Usage: run.sh [slices|kubelet]   (the scenes are in guest/; without an argument, both run)
# Needs root on an x86-64 Debian host, with qemu-system-x86, mmdebstrap and micromamba.
# DEBIAN_MIRROR names another mirror, and PYTHON an interpreter with pip and the test extra.
set -euo pipefail
cd "$(dirname "$0")/../.."
export PYTHON=${PYTHON:-python3}
cache=${XDG_CACHE_HOME:-$HOME/.cache}/gpuplug/vm

if [[ $# -gt 0 && $* != slices && $* != kubelet ]]; then
    echo "usage: $0 [slices|kubelet]" >&2
    exit 2
fi
for program in qemu-system-x86_64 mmdebstrap mke2fs; do
    if ! command -v "$program" >/dev/null; then
        echo "$program is missing; run: apt-get install qemu-system-x86 mmdebstrap e2fsprogs" >&2
        exit 1
    fi
done

tools=$("$PYTHON" -c 'from tests.e2e.cluster import tools_for; print(tools_for("containerd2"))')
base=$cache/base-$(cat tests/vm/base.sh requirements.txt | sha256sum | cut -c1-12)
[[ -e $base/kernel/vmlinuz ]] || tests/vm/base.sh "$base"
work=$(mktemp -d "$cache/work.XXXXXX")
trap 'rm -rf --one-file-system "$work"' EXIT
tests/vm/build.sh "$base" "$tools" "$work"

failed=0
for scene in ${1:-slices kubelet}; do
    tests/vm/boot.sh "$tools" "$work" "$scene" || failed=1
done
exit $failed
