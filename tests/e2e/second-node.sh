#!/usr/bin/env bash
# The node "second": another kubelet and containerd in the cluster of node.sh. It shares the first node's network,
# and has its own processes, /run, /var/lib and cgroups. It lasts until it or its parent is killed.
# Started again with the same FOLDER, it is that node after a reboot.
#
#   second-node.sh STATE FOLDER SHARED   STATE is node.sh's, and both nodes see the first's folder SHARED
#   node.sh exec FOLDER CMD...           run a command on it
set -euo pipefail
here=$(dirname "$(realpath "$0")") state=$1 shared=$3
if [[ $$ != 1 ]]; then
    cp "$state"/{path,kubeconfig} "$2"
    echo $$ >"$2/unshare.pid"
    # Not inside the first's PID namespace, whose agent would take these pods for its own.
    exec nsenter --target "$(pgrep -P "$(<"$state/unshare.pid")")" --mount --net --cgroup \
        setpriv --pdeathsig KILL unshare --mount --pid --uts --ipc --fork --kill-child --mount-proc "$0" "$@"
fi
PATH=$(<"$state/path")
unset {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
mkdir -p "$2"/{lib,shared} /etc/gpuplug
cd "$2"

hostname second
sed 's/10\.96\.1\.1/10.96.128.1/' /etc/cni/net.d/10-node.conflist >cni.conflist
# The new /proc lacks the files by which node.sh keeps the kubelet from changing the machine's settings.
for key in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops} kernel/keys/root_max{keys,bytes}; do
    mount --bind "/run/sysctl.${key##*/}" "/proc/sys/$key"
done
mount --bind "$shared" shared
mount --bind lib /var/lib
for dir in /run /var/log /etc/{cdi,gpuplug,cni/net.d,kubernetes/manifests}; do
    mount -t tmpfs tmpfs "$dir"
done
mkdir -p /run/cdi "$shared"
mount --move shared "$shared"
mount --make-rshared /
cp cni.conflist /etc/cni/net.d/

# A kubelet removes the cgroups of pods that it does not know.
for dir in /sys/fs/cgroup/*/; do
    mkdir -p "$dir/second"
    find "$dir/second" -mindepth 1 -type d -delete || true # a kubelet takes seconds over each that the last boot left
done
cp /sys/fs/cgroup/cpuset/cpuset.{cpus,mems} /sys/fs/cgroup/cpuset/second/

containerd --config "$state/containerd.toml" >containerd.log 2>&1 &
until ctr version >/dev/null 2>&1; do sleep 0.1; done
"$here/node.sh" _image localhost/pause:1 "$state/busybox" /bin/sleep 2147483647
"$here/node.sh" _image localhost/busybox:1 "$state/busybox" /bin/sh
kubelet --config "$state/kubelet.yaml" --kubeconfig "$state/kubeconfig" --node-ip 10.96.0.1 \
    --port 10260 --healthz-port 0 --read-only-port 0 --cgroup-root /second >kubelet.log 2>&1 &
wait $!
