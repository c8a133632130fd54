#!/usr/bin/env bash
# Puts the programs of another Kubernetes version than install.sh's into DIR/bin, and changes nothing else.
# Usage: install-kubernetes.sh DIR VERSION   (such as 1.33; conda-forge's newest build of it is taken)
set -euo pipefail
dir=$(realpath -m "${1:?usage: install-kubernetes.sh DIR VERSION}")
version=${2:?usage: install-kubernetes.sh DIR VERSION}

micromamba create -y -q -p "$dir/conda" -c conda-forge kubernetes-{server,node,client}="$version"
mkdir -p "$dir/bin"
ln -sf "$dir"/conda/bin/{kubectl,kube-apiserver,kube-scheduler,kube-controller-manager,kubelet} "$dir/bin/"
