#!/usr/bin/env bash
# Makes the guest's disk from this checkout, in DIR, with the kernel and the cluster's credentials beside it.
# Usage: build.sh BASE TOOLS DIR   (BASE is a folder that base.sh filled, and TOOLS one of tests/e2e/install.sh)
set -euo pipefail
here=$(cd "$(dirname "$0")" && pwd)
repo=$here/../..
base=$(realpath "$1") tools=$(realpath "$2")
cd "$3"
umask 022

put() { install -D -m 0644 /dev/stdin "root$1"; }

add_gpuplug() {
    local site=/usr/local/lib/python3.11/dist-packages
    cp -a "$repo/deviceplugin" "$repo/csvdiscovery" "root$site"
    chmod -R a+rX "root$site"
    chroot root python3 -m compileall -q "$site"
    install "$here/gpuplug.py" root/usr/local/bin/gpuplug
}

archive() { # NAME ROOTFS ENTRYPOINT: an image with one layer, in the form of `docker save`
    mkdir -p archive images
    tar -C "$2" -cf archive/layer.tar .
    cat >archive/config.json <<END
{"architecture": "amd64", "os": "linux",
 "config": {"Entrypoint": $3, "Env": ["PATH=/usr/local/bin:/usr/bin:/bin"]},
 "rootfs": {"type": "layers", "diff_ids": ["sha256:$(sha256sum <archive/layer.tar | cut -c-64)"]}}
END
    echo "[{\"Config\": \"config.json\", \"RepoTags\": [\"$1\"], \"Layers\": [\"layer.tar\"]}]" >archive/manifest.json
    tar -C archive -cf "images/${1//[\/:]/-}.tar" manifest.json config.json layer.tar
}

add_images() { # A containerd on the host unpacks them, which would take an emulated CPU minutes.
    mkdir -p busybox/bin
    cp -L "$tools/bin/busybox" busybox/bin/
    busybox/bin/busybox --list | grep -vx busybox | xargs -I{} ln -s busybox busybox/bin/{}
    archive localhost/busybox:1 busybox '["sleep", "2147483647"]'
    archive gpuplug:local root '["gpuplug"]'
    cat >unpack.toml <<END
version = 3
root = "$PWD/root/var/lib/containerd"
imports = []
disabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]
END
    # shellcheck disable=SC2016
    PATH=$tools/bin:$PATH unshare --mount --net --pid --fork --kill-child --mount-proc bash -ec '
        mount -t tmpfs tmpfs /run
        containerd --config unpack.toml >unpack.log 2>&1 &
        until ctr version >/dev/null 2>&1; do kill -0 $! && sleep 0.2 || { cat unpack.log; exit 1; }; done
        for image in images/*.tar; do ctr -n k8s.io images import --local "$image" >/dev/null; done
        kill $! && wait'
    rm -r archive images busybox
}

add_units() {
    cp -R "$here/guest" root/checks
    cp "$repo"/systemd/*.service "$here"/guest/*.service root/etc/systemd/system
    put /etc/tmpfiles.d/gpuplug.conf <"$repo/systemd/tmpfiles.conf"
    cp -a "$base/kernel/lib/modules" root/usr/lib/
    chroot root depmod "$(ls root/usr/lib/modules)"
    put /etc/hostname <<<node
    put /etc/hosts <<<'127.0.0.1 localhost'
    put /etc/resolv.conf </dev/null
}

add_node() {
    openssl req -x509 -newkey rsa:2048 -nodes -days 30 -subj /CN=kubernetes -keyout tls.key -out tls.crt \
        -addext subjectAltName=IP:10.96.0.1,IP:127.0.0.1 2>/dev/null
    openssl rand -hex 16 >token
    put /etc/kubernetes/tls.crt <tls.crt
    put /etc/kubernetes/token <token
    cat >kubeconfig <<END
apiVersion: v1
kind: Config
clusters: [{name: vm, cluster: {server: "https://127.0.0.1", certificate-authority: tls.crt}}]
users: [{name: vm, user: {token: "$(<token)"}}]
contexts: [{name: vm, context: {cluster: vm, user: vm}}]
current-context: vm
END
    sed s/127.0.0.1/10.96.0.1/ kubeconfig | put /etc/kubernetes/kubeconfig
    cp -L "$tools"/bin/{kubelet,containerd,containerd-shim-runc-v2,runc} root/usr/local/bin/
    cp -L "$tools/conda/lib/libseccomp.so.2" root/usr/local/lib/ # runc needs a newer one than Debian 12 has
    chroot root ldconfig
    chroot root /usr/local/bin/runc --version >/dev/null
    install -D -t root/opt/cni/bin "$tools"/cni/{bridge,host-local,loopback}
    put /etc/cni/net.d/10-node.conflist <<END
{"cniVersion": "1.0.0", "name": "node", "plugins": [{"type": "bridge", "bridge": "cni0",
  "ipam": {"type": "host-local", "subnet": "10.96.0.0/16", "rangeStart": "10.96.1.1"}}]}
END
    put /etc/containerd/config.toml <<END
version = 2
[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "localhost/busybox:1"
  enable_cdi = true
  cni.bin_dir = "/opt/cni/bin"
[plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
  runtime_type = "io.containerd.runc.v2"
  options.SystemdCgroup = true
END
    put /etc/kubernetes/kubelet.yaml <<END
apiVersion: kubelet.config.k8s.io/v1beta1
kind: KubeletConfiguration
containerRuntimeEndpoint: unix:///run/containerd/containerd.sock
cgroupDriver: systemd
failCgroupV1: true
enableServer: false
makeIPTablesUtilChains: false
nodeStatusUpdateFrequency: 4s
END
}

cp -a "$base/root" root
cp "$base/kernel/vmlinuz" .
add_gpuplug
add_images # now, since gpuplug's image is this root before it becomes a node
add_units
add_node
mke2fs -q -t ext4 -d root disk 4G >/dev/null
rm -r root
