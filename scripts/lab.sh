#!/usr/bin/env bash
# From nothing to a GPU pod that passes, in kind. Safe to run again. `make lab` calls this.
#
#   CLUSTER      the cluster, which is created if it does not exist (default: gpu-lab)
#   SIMULATE     a simulated host, by name or file, in place of this host's GPUs
#   RUNTIME      cdi (default) or nvidia
#   KIND_IMAGE   the node image, and
#   KIND_CONFIG  kind's config file, for a new cluster
set -euo pipefail
top=$(realpath "$(dirname "$0")/..")
cluster=${CLUSTER:-gpu-lab}
simulate=${SIMULATE:-}

die() { printf 'lab: %s\n' "$1" >&2 && exit 1; }
step() { printf '\n== %s\n' "$1"; }
kube() { kubectl --context "kind-$cluster" "$@"; }

for tool in docker kind kubectl; do command -v $tool >/dev/null || die "$tool is not on PATH; install it"; done
docker info >/dev/null 2>&1 || die "Docker does not answer; start it, and join the group docker or use sudo"
[[ -n $simulate || -e /dev/nvidiactl || -e /etc/nv_tegra_release ]] ||
    die "this host shows no NVIDIA GPU; install the driver, or run \`make lab SIMULATE=a100\`"
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

step images
images=(gpuplug:local) check=simulated-check
docker build --tag gpuplug:local "$top"
if [[ -z $simulate ]]; then
    make -C "$top/examples/cuda-check" image
    images+=(gpuplug-cuda-check:local) check=cuda-check
fi

step "cluster $cluster"
if grep -qxF -- "$cluster" <<<"$(kind get clusters 2>/dev/null)"; then
    kind export kubeconfig --name "$cluster"
else
    kind create cluster --name "$cluster" ${KIND_IMAGE:+--image "$KIND_IMAGE"} ${KIND_CONFIG:+--config "$KIND_CONFIG"}
fi
"$top/scripts/enable-gpu-in-kind.sh" --runtime "${RUNTIME:-cdi}" ${simulate:+--simulate "$simulate"} "$cluster" |
    tee "$scratch/enabled"
kind load docker-image --name "$cluster" "${images[@]}"

step "the host's processes"
# A node has a PID namespace of its own, so its agent would not see a hold's job that runs on the host. A new proc file
# system shows the namespace of whoever mounts it.
mounted=
for node in $(kind get nodes --name "$cluster" | sort); do
    if ! docker exec "$node" test -e /run/host-proc/self; then
        docker exec "$node" mkdir -p /run/host-proc
        docker run --rm --privileged --pid host --network none --entrypoint nsenter gpuplug:local \
            --target "$(docker inspect --format '{{.State.Pid}}' "$node")" --mount \
            mount --no-mtab --types proc proc /run/host-proc ||
            echo "$node: cannot mount the host's /proc; \`gpuplug status\` says what the agent then misses" >&2
    fi
    mounted+=$(docker exec "$node" stat --format '%d.' /run/host-proc || true)
done

step gpuplug
setting=$(sed -n 's/.* GPUPLUG_SIMULATE=//p' "$scratch/enabled")
env=${setting:+"env: [{name: GPUPLUG_SIMULATE, value: '$setting'}]"}
cp "$top/manifests/gpuplug.yaml" "$scratch"
# The annotations restart the pods for a rebuilt image, whose name is the same, and for a new mount of /proc.
cat >"$scratch/kustomization.yaml" <<END
resources: [gpuplug.yaml]
patches:
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: gpuplug, namespace: kube-system}
      spec:
        template:
          metadata:
            annotations:
              gpuplug.dev/image-id: "$(docker image inspect --format '{{.Id}}' gpuplug:local)"
              gpuplug.dev/host-proc: "$mounted"
          spec:
            containers: [{name: plugin, $env}, {name: agent, $env}]
END
for _ in {1..120}; do # a new cluster has no service account yet, and a restarted containerd may stall the API server
    kube --namespace default get serviceaccount default >/dev/null 2>&1 && break
    sleep 1
done
kube wait nodes --all --for condition=Ready --timeout 3m
kube apply --kustomize "$scratch"
advice="run: kubectl --context kind-$cluster -n kube-system exec daemonset/gpuplug -- gpuplug doctor"
kube --namespace kube-system rollout status daemonset/gpuplug --timeout 3m || die "gpuplug is not ready; $advice"

step "a GPU pod"
kube --namespace default delete pod $check --ignore-not-found
kube --namespace default create --filename "$top/manifests/examples/$check.yaml"
for _ in {1..120}; do
    phase=$(kube --namespace default get pod $check --output 'jsonpath={.status.phase}')
    [[ $phase == Succeeded || $phase == Failed ]] && break
    sleep 1
done
kube --namespace default logs $check || true
if [[ $phase != Succeeded ]]; then
    kube --namespace default events --for "pod/$check" >&2
    die "the pod $check is $phase; $advice"
fi
echo "The lab is up. Remove it with: kind delete cluster --name $cluster"
