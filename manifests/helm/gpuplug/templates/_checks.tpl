{{/* Values that are refused, or warned of. The schema has already checked their names and types. */}}

{{/*
The cluster's minor version, or nothing if it is unknown. Without a cluster Helm makes one up: Helm lists kinds only for a
real cluster, and one that knows DRA's API assumes at least 1.34, unless it was built with no version and assumes 1.20.
*/}}
{{- define "gpuplug.kubeMinor" -}}
{{- $minor := .Capabilities.KubeVersion.Minor | regexFind "[0-9]+" | int }}
{{- $apis := .Capabilities.APIVersions }}
{{- if or ($apis.Has "apps/v1/DaemonSet") (and ($apis.Has "resource.k8s.io/v1") (gt $minor 20)) }}{{ $minor }}{{ end }}
{{- end }}

{{/* A Kubernetes quantity, such as 64Mi or 100m, as a plain number. */}}
{{- define "gpuplug.quantity" -}}
{{- $text := toString . }}
{{- $suffix := regexFind "[A-Za-z]*$" $text }}
{{- $factors := dict "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- mulf (trimSuffix $suffix $text) (get $factors $suffix | default 1) }}
{{- end }}

{{/* Takes a value's name and the value. Helm merges our requests into a user's limits, and may so exceed them. */}}
{{- define "gpuplug.resources" -}}
{{- $name := index . 0 }}
{{- $resources := index . 1 | default dict }}
{{- range $kind, $limit := $resources.limits }}
  {{- $request := get ($resources.requests | default dict) $kind }}
  {{- if and $limit $request (gt (include "gpuplug.quantity" $request | float64) (include "gpuplug.quantity" $limit | float64)) }}
    {{- $fix := printf "raise or remove the limit, or lower %s.requests.%s" $name $kind }}
    {{- if eq $kind "memory" }}
      {{- $fix = "gpuplug is a Python program and needs more than NVIDIA's: remove the limit, or raise it to 128Mi or more" }}
    {{- end }}
    {{- fail (printf "%s.limits.%s is %v, below the request of %v; %s" $name $kind $limit $request $fix) }}
  {{- end }}
{{- end }}
{{- toYaml $resources }}
{{- end }}

{{- define "gpuplug.checkImage" -}}
{{- $repository := toString .Values.image.repository }}
{{- $tag := toString .Values.image.tag }}
{{- $theirTag := and (regexMatch "^v0\\.(1[0-9]|20)\\.[0-9]" $tag) (ne $tag (print "v" .Chart.AppVersion)) }}
{{- $fix := "which has no gpuplug command; set image.repository and image.tag to an image of gpuplug" }}
{{- if or (regexMatch "nvidia[/-]k8s-device-plugin(@.*)?$" $repository) (and $theirTag (eq (base $repository) "k8s-device-plugin")) }}
  {{- fail (printf "image.repository is %s, NVIDIA's image, %s" $repository $fix) }}
{{- else if and $theirTag (eq $repository "gpuplug") }}
  {{- fail (printf "image.tag is %s, a version of NVIDIA's image, %s" $tag $fix) }}
{{- end }}
{{- end }}

{{/* The pod's containers share one network. */}}
{{- define "gpuplug.checkPorts" -}}
{{- $taken := dict (toString (int .Values.port)) "port" }}
{{- range $name, $present := dict "agent" .Values.agent.enabled "dra" (include "gpuplug.dra" .) "mps" (include "gpuplug.mps" .) }}
  {{- with and $present (get (get $.Values $name) "port") }}
    {{- $port := toString (int .) }}
    {{- if hasKey $taken $port }}{{ fail (printf "%s and %s.port are both %s; change one" (get $taken $port) $name $port) }}{{ end }}
    {{- $_ := set $taken $port (print $name ".port") }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Fails early for a choice of config that every pod would fail on. */}}
{{- define "gpuplug.checkConfig" -}}
{{- $config := .Values.config }}
{{- if and $config.map $config.default (not (hasKey $config.map $config.default)) }}
  {{- fail (printf "config.default is %q, and the configs are %v" $config.default (keys $config.map | sortAlpha)) }}
{{- end }}
{{- range without ($config.fallbackStrategies | default list) "named" "single" "empty" }}
  {{- fail (printf "config.fallbackStrategies has %q; allowed: named, single, empty" .) }}
{{- end }}
{{- end }}

{{/* Fails early for DRA values that could only give a node without GPUs. */}}
{{- define "gpuplug.checkDra" -}}
{{- if not (and .Values.devicePlugin.enabled .Values.agent.enabled) }}
  {{- fail "DRA needs devicePlugin.enabled and agent.enabled: the agent takes each GPU from the plugin and gives it to DRA" }}
{{- end }}
{{- if not (has .Values.dra.unassigned (list "dra" "kubernetes" "none")) }}
  {{- fail (printf "dra.unassigned is %v; allowed: dra, kubernetes, none" .Values.dra.unassigned) }}
{{- end }}
{{- if not (kindIs "map" (.Values.dra.featureGates | default dict)) }}
  {{- fail "dra.featureGates is a map, such as dra.featureGates.DynamicMIG=true" }}
{{- end }}
{{- with include "gpuplug.kubeMinor" . | int }}
  {{- if or (lt . 34) (not ($.Capabilities.APIVersions.Has "resource.k8s.io/v1")) }}
    {{- $switch := empty $.Values.fabric.enabled | ternary "dra.enabled" "fabric.enabled" }}
    {{- fail (printf "%s needs the API resource.k8s.io/v1, which came with Kubernetes 1.34, and this cluster (1.%d) does not serve it; upgrade the cluster, or turn %s off and keep the device plugin" $switch . $switch) }}
  {{- end }}
  {{- if and (eq . 34) (include "gpuplug.asksForGpuName" $) (not (include "gpuplug.renamesPlugin" $)) }}
    {{- fail "dra.renamePlugin=false needs Kubernetes 1.35: the scheduler of 1.34 never gives DRA a resource that the Node lists, even at 0; leave it true" }}
  {{- end }}
{{- end }}
{{- end }}

{{- define "gpuplug.check" -}}
{{- if .Values.devicePlugin.enabled }}{{ include "gpuplug.checkPorts" . }}{{ end }}
{{- $values := .Values }}
{{- if $values.namespace }}
  {{- fail "the value namespace is not read, here or by NVIDIA's chart; remove it, and use --namespace or namespaceOverride" }}
{{- end }}
{{- if $values.legacyDaemonsetAPI }}
  {{- fail "legacyDaemonsetAPI asks for extensions/v1beta1, which Kubernetes 1.16 removed; remove the value" }}
{{- end }}
{{- if include "gpuplug.dra" . }}{{ include "gpuplug.checkDra" . }}{{ end }}
{{- if not (or $values.devicePlugin.enabled $values.gfd.enabled) }}
  {{- fail "devicePlugin.enabled and gfd.enabled are both off, so there is nothing to install; turn one on" }}
{{- end }}
{{- include "gpuplug.checkImage" . }}
{{- include "gpuplug.checkConfig" . }}
{{- include "gpuplug.checkMaintenance" . }}
{{- end }}

{{/* One line for each value that renders, but may not do what the user expects. */}}
{{- define "gpuplug.warnings" -}}
{{- $values := .Values }}
{{- $placement := toJson (list $values.nodeSelector $values.affinity) }}
{{- if ($values.nfd | default dict).enabled }}
nfd.enabled installs nothing: gpuplug needs no Node Feature Discovery. If something else does, install its own chart.
{{- end }}
{{- if contains "feature.node.kubernetes.io/" $placement }}
nodeSelector or affinity uses Node Feature Discovery's labels. If it came with NVIDIA's release, uninstalling that removes them, and gpuplug leaves every node. Select on a label of your own.
{{- end }}
{{- if and $values.gfd.enabled (regexMatch "nvidia\\.com/(cuda\\.|mig\\.(capable|strategy)|mps\\.capable|gpu\\.(product|count|family|memory|compute|machine|replicas))" $placement) }}
nodeSelector or affinity uses a GPU label that gpuplug itself writes, so it never starts on a node that lacks the label. Select on a label of your own.
{{- end }}
{{- with (($values.resources | default dict).limits | default dict).memory }}
{{- if lt (include "gpuplug.quantity" . | float64) (include "gpuplug.quantity" "128Mi" | float64) }}
resources.limits.memory is below 128Mi. gpuplug needs more than NVIDIA's plugin, and if it is killed the node has no GPUs.
{{- end }}
{{- end }}
{{- $pod := $values.podSecurityContext | default dict }}
{{- if or $pod.runAsNonRoot $pod.runAsUser }}
podSecurityContext asks for a user other than root, who cannot open the kubelet's folders or see other users' processes. Remove runAsUser and runAsNonRoot.
{{- end }}
{{- if $values.devicePlugin.enabled }}
{{- include "gpuplug.pluginWarnings" . }}
{{- end }}
{{- include "gpuplug.gpuNameWarnings" . }}
{{- end }}

{{- define "gpuplug.pluginWarnings" -}}
{{- $values := .Values }}
{{- $security := include "gpuplug.pluginSecurity" . | fromYaml }}
{{- $confined := and $values.securityContext (not $values.securityContext.privileged) }}
{{- if and $confined $values.compatWithCPUManager }}
compatWithCPUManager makes the plugin privileged, whatever securityContext says: the CPU manager would take its device nodes away.
{{- end }}
{{- if and $confined $values.agent.enabled }}
securityContext confines only the plugin. The agent is privileged and has hostPID; agent.enabled=false leaves it out.
{{- end }}
{{- if and (has $values.migStrategy (list "single" "mixed")) (not (include "gpuplug.isAdmin" $security)) }}
migStrategy needs to read MIG instances, which securityContext forbids. Add SYS_ADMIN to securityContext.capabilities.add.
{{- end }}
{{- if and $values.agent.enabled (eq (toString $values.mps.enableHostPID) "false") }}
mps.enableHostPID=false has no effect: the agent shares the pod, and needs hostPID. agent.enabled=false leaves it out.
{{- end }}
{{- if and (not $values.agent.enabled) (or $values.gfd.enabled (gt (len ($values.config.map | default dict)) 1)) }}
Without the agent, nodes get no GPU labels, and nvidia.com/device-plugin.config is not read.
{{- end }}
{{- if and (eq (include "gpuplug.kubeMinor" .) "28") (eq (join "," $values.deviceListStrategy) "cdi-cri") }}
deviceListStrategy is cdi-cri alone, which a kubelet of 1.28 drops unless its gate DevicePluginCDIDevices is on: pods then start with no GPU. Use cdi-annotations.
{{- end }}
{{- end }}
