#!/usr/bin/env bash
# Makes the part of the guest that seldom changes: Debian with gpuplug's pinned requirements in DIR/root,
# and Debian's kernel in DIR/kernel. Usage: base.sh DIR
set -euo pipefail
repo=$(cd "$(dirname "$0")/../.." && pwd)
dir=$(realpath -m "${1:?usage: base.sh DIR}")
python=$("${PYTHON:-python3}" -c 'import sys; print(sys.executable)') # PYTHON may be relative to the folder that we leave
rm -rf --one-file-system "$dir"
mkdir -p "$dir"
cd "$dir"

# The host's own apt settings name its mirror or proxy.
apt-config dump | grep '^Acquire::.*[Pp]roxy' >apt.conf || true
mmdebstrap --quiet --variant=essential --aptopt="$dir/apt.conf" \
    --include=systemd,dbus,python3,libstdc++6,util-linux,mount,passwd,iproute2,kmod \
    --dpkgopt='path-exclude=/usr/share/'{doc,info,locale,man}'/*' bookworm root ${DEBIAN_MIRROR:+"$DEBIAN_MIRROR"}
rm -f root/etc/apt/apt.conf.d/99mmdebstrap
site=/usr/local/lib/python3.11/dist-packages
"$python" -m pip install --quiet --python-version 3.11 --only-binary :all: --no-deps --no-compile \
    --requirement "$repo/requirements.txt" --target "root$site"
chroot root python3 -m compileall -q "$site"

package=$(apt-cache depends linux-image-cloud-amd64 | awk '/Depends: linux-image/ {print $2}')
apt-get -qq -oAPT::Sandbox::User=root download "$package"
dpkg-deb -x linux-image-*.deb kernel
rm linux-image-*.deb
mv kernel/boot/vmlinuz-* kernel/vmlinuz # last, so it shows that the folder is whole
