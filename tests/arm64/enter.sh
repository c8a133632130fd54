#!/usr/bin/env bash
# Runs a command in an arm64 root, as an ordinary user and with only a loopback interface.
# Usage: enter.sh ROOT COMMAND...
#
# The tests start arm64 programs, so the kernel has to know their emulator. Since Linux 6.7 a user namespace can have a
# binfmt_misc of its own, which leaves the machine's alone. An earlier kernel refuses the mount.
set -euo pipefail
if (($$ != 1)); then exec unshare --map-root-user --mount --net --pid --fork --kill-child "$0" "$@"; fi
root=$1

mount -t proc proc "$root/proc"
mount --rbind /dev "$root/dev"
mount --rbind /sys "$root/sys"
ip link set lo up
binfmt=$root/proc/sys/fs/binfmt_misc
if ! mount -t binfmt_misc binfmt_misc "$binfmt"; then
    echo "this kernel gives a user namespace no binfmt_misc of its own; use Linux 6.7 or later" >&2
    exit 1
fi
cat /usr/lib/binfmt.d/qemu-aarch64.conf >"$binfmt/register"

# Not with exec: the command would be process 1, which ignores signals and has to reap orphans.
trap 'exit 1' INT TERM
unshare --map-user 1000 --map-group 1000 --root "$root" \
    env -i PATH=/opt/gpuplug/bin:/usr/bin:/bin HOME=/home/tester LANG=C.UTF-8 "${@:2}" &
wait $!
