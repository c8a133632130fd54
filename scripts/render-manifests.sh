#!/usr/bin/env bash
# Renders the plain manifests from the Helm chart, and copies the alerts into it. With --check, only tells whether
# they are current.
set -euo pipefail
cd "$(dirname "$0")/../manifests"
[[ $* == "" || $* == --check ]] || { echo "usage: $0 [--check]" >&2; exit 2; }
command -v helm >/dev/null || { echo "$0: helm is not on PATH" >&2; exit 1; }
check=$#

write() { # FILE TEXT
    if ((check)); then
        diff -u "$1" - <<<"$2" || { echo "manifests/$1 is out of date; run \`make manifests\`" >&2; return 1; }
    else
        echo "$2" >"$1"
    fi
}

# Each file is rendered for the oldest Kubernetes that it is meant for. Helm's own choice changes with its version.
# The file is for the later versions too, so the chart's warning about that one is left out.
render() { # FILE KUBERNETES DESCRIPTION HELM_ARGS...
    local text
    text=$(
        echo "# $3"
        echo "# Rendered from the Helm chart by \`make manifests\`. No image is published: see docs/guides/install.md."
        helm template gpuplug helm/gpuplug --namespace kube-system --values helm/plain-values.yaml \
            --kube-version "$2" "${@:4}" |
            grep -v -e '^# Source: ' -e '^# Warning: On Kubernetes ' -e '^ *$'
    )
    write "$1" "$text"
}

# Helm reads no file outside the chart.
write helm/gpuplug/files/alerts.yaml "$(echo "# Copied from manifests/alerts.yaml by \`make manifests\`." && sed 1d alerts.yaml)"

render gpuplug.yaml 1.30.0 "gpuplug: the device plugin, and the agent that takes GPUs for holds on the host."
render plugin-only/gpuplug.yaml 1.30.0 "gpuplug's device plugin alone: no holds, no hostPID and no RBAC." \
    --set agent.enabled=false,gfd.enabled=false
render dra.yaml 1.34.0 "gpuplug with every GPU given to its DRA driver. It takes the place of gpuplug.yaml." \
    --set dra.enabled=true
render fabric.yaml 1.34.0 "gpuplug with DRA and the fabric controller. It takes the place of gpuplug.yaml." \
    --set fabric.enabled=true,fabric.configMap=gpuplug-fabric
