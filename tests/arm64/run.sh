#!/usr/bin/env bash
# Installs the wheel with the pinned requirements in an arm64 Debian root, as the Dockerfile does, and runs the demo and
# the Jetson tests there under qemu-user. Arguments go to pytest.
# Needs root on Debian with Linux 6.7 or later, qemu-user-static and mmdebstrap.
# DEBIAN_MIRROR names another mirror, and PYTHON an interpreter with pip.
set -euo pipefail
cd "$(dirname "$0")/../.."
python=${PYTHON:-python3}
cache=${XDG_CACHE_HOME:-$HOME/.cache}/gpuplug/arm64
packages="base-files,bash,coreutils,dash,libc-bin,libstdc++6,python3,python3-pip"
test_tools=(hypothesis jsonschema pytest)

for program in qemu-aarch64-static mmdebstrap; do
    if ! command -v "$program" >/dev/null; then
        echo "$program is missing; run: apt-get install qemu-user-static mmdebstrap" >&2
        exit 1
    fi
done
mkdir -p "$cache"
work=$(mktemp -d "$cache/work.XXXXXX")
trap 'rm -rf --one-file-system "$work"' EXIT
root=$work/root
inside() { tests/arm64/enter.sh "$root" "$@"; }
pip_inside() { inside pip --python /opt/gpuplug --no-cache-dir "$@"; }
# Bytecode suits every CPU, and the host writes it ten times as fast. A host with another Python leaves it to the guest.
compile() { "$python" -m compileall -q -s "$root" -p / "$@"; }

make_base() {
    local platforms=(--platform=manylinux2014_aarch64 --platform=manylinux_2_{17..36}_aarch64) # up to Debian 12's glibc
    # The host's own apt settings name its mirror or proxy.
    apt-config dump | grep '^Acquire::.*[Pp]roxy' >"$work/apt.conf" || true
    mmdebstrap --quiet --variant=extract --architectures=arm64 --include="$packages" --aptopt="$work/apt.conf" \
        bookworm "$root" ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"}
    mkdir -p "$root"/{dev,proc,sys,tmp,home/tester,wheels}
    echo 'tester:x:1000:1000::/home/tester:/bin/sh' >"$root/etc/passwd"
    echo '127.0.0.1 localhost' >"$root/etc/hosts"
    "$python" -m pip download --quiet --dest "$root/wheels" --python-version 3.11 "${platforms[@]}" \
        --only-binary :all: --requirement requirements.txt "${test_tools[@]}"
    cp requirements.txt "$root/wheels"
    compile "$root"/usr/lib/python3{,.11}
    inside /sbin/ldconfig
    inside python3 -m venv --without-pip /opt/gpuplug
    pip_inside install --quiet --no-compile --no-index --find-links /wheels \
        --requirement /wheels/requirements.txt "${test_tools[@]}"
    compile "$root/opt/gpuplug"
    mv "$root" "$1"
}

base=$cache/base-$(cat <(declare -p packages test_tools) <(declare -f make_base) requirements.txt | sha256sum | cut -c1-12)
[[ -d $base ]] || make_base "$base"
cp -a "$base" "$root"
DIST=$root/dist PYTHON=$python scripts/dist.sh wheel >/dev/null
pip_inside install --quiet --no-compile --no-deps "/dist/$(ls "$root/dist")"
compile "$root/opt/gpuplug"
pip_inside check

# Without the packages' own folders, so that the tests import what the wheel installed.
mkdir -p "$root/src/gpuplug" "$root/src/shared"
cp -R tests pyproject.toml "$root/src/gpuplug"
[[ ! -d ../shared/samples ]] || cp -R ../shared/samples "$root/src/shared"

inside python3 -c 'import platform; print(platform.machine(), "Python", platform.python_version())'
qemu-aarch64-static --version | head -1
inside gpuplug demo
inside gpuplug demo --simulate orin
inside env --chdir /src/gpuplug pytest -q -p tests.arm64.jetson_tests "$@"
echo "passed on arm64 in $SECONDS s"
