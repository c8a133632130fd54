#!/usr/bin/env bash
# Boots the disk that build.sh left in DIR, runs guest/SCENE.py, and leaves the disk as it was.
# Usage: boot.sh TOOLS DIR slices|kubelet
#
# All of it runs in private network and PID namespaces, with only a loopback interface. The control plane of the scene
# "kubelet" runs there too, where it needs no emulation. QEMU shows that loopback to the guest as 10.96.0.1, which is
# also the address of the Service "kubernetes", so no kube-proxy is needed.
set -euo pipefail
if (($$ != 1)); then exec unshare --net --pid --fork --kill-child --mount-proc "$0" "$@"; fi
manifest=$(realpath "$(dirname "$0")/../../manifests/gpuplug.yaml")
PATH=$(realpath "$1")/bin:$PATH
scene=$3
cd "$2"
trap 'exit 1' INT TERM # process 1 would ignore them

start_control_plane() {
    export KUBECONFIG=$PWD/kubeconfig KUBECACHEDIR=$PWD/cache
    unset {http,https,all}_proxy {HTTP,HTTPS,ALL}_PROXY
    ip link set lo up
    rm -rf etcd
    echo "$(<token),admin,admin,system:masters" >tokens.csv
    etcd --data-dir etcd --unsafe-no-fsync &>etcd.log &
    kube-apiserver --etcd-servers http://127.0.0.1:2379 --advertise-address 10.96.0.1 --secure-port 443 \
        --service-cluster-ip-range 10.96.0.0/24 --endpoint-reconciler-type none \
        --tls-cert-file tls.crt --tls-private-key-file tls.key --token-auth-file tokens.csv \
        --authorization-mode RBAC --allow-privileged --service-account-issuer https://kubernetes.default.svc \
        --service-account-key-file tls.key --service-account-signing-key-file tls.key &>apiserver.log &
    until kubectl get --raw /readyz &>/dev/null; do
        kill -0 $! || { tail apiserver.log && exit 1; }
        sleep 1
    done
    local common=(--kubeconfig kubeconfig --leader-elect=false --secure-port 0)
    kube-scheduler "${common[@]}" &>scheduler.log &
    kube-controller-manager "${common[@]}" --root-ca-file tls.crt --service-account-private-key-file tls.key \
        --node-monitor-grace-period 10m &>controller-manager.log &
    kubectl apply --filename "$manifest" >/dev/null
    kubectl --namespace kube-system set env daemonset/gpuplug GPUPLUG_SIMULATE=pcie >/dev/null
}

# Some virtual machines have a /dev/kvm without the CPU's support, and a guest hangs there.
if [[ -w /dev/kvm ]] && grep -qwE 'vmx|svm' /proc/cpuinfo; then
    machine=(-accel kvm -cpu host)
else
    machine=(-accel tcg -cpu Nehalem)
fi
if [[ $scene == kubelet ]]; then
    start_control_plane
    machine+=(-m 3072 -nic "user,model=virtio-net-pci,net=10.96.0.0/16,host=10.96.0.1")
else
    machine+=(-m 2048 -nic none)
fi

echo "== $scene, with ${machine[1]}"
kernel="console=ttyS0 quiet loglevel=1 panic=-1 mitigations=off hugepages=16 root=/dev/nvme0n1 rootwait rw"
timeout 1800 qemu-system-x86_64 "${machine[@]}" -smp 2 -display none -serial stdio -no-reboot \
    -drive file=disk,format=raw,if=none,id=disk,snapshot=on -device nvme,drive=disk,serial=root \
    -kernel vmlinuz -append "$kernel init=/lib/systemd/systemd systemd.unit=checks@$scene.service" </dev/null |
    tee "$scene.log" &
wait $!
echo "== $scene took $SECONDS s"
grep -q '^all checks passed' "$scene.log"
