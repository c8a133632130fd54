{{/* Which folders of the host the pod mounts, and where each container finds them. */}}

{{/* `helm upgrade --reuse-values` from a release without hostPaths gives none, so the defaults are here too. */}}
{{- define "gpuplug.defaultHostPaths" }}
state: /var/lib/gpuplug
run: /run/gpuplug
config: /etc/gpuplug
cdiStatic: /etc/cdi
cdi: /var/run/cdi
devicePlugins: /var/lib/kubelet/device-plugins
root: /
etc: /etc
sys: /sys
dev: /dev
{{- end }}

{{/* One of hostPaths, quoted. Takes the chart's context and the key. */}}
{{- define "gpuplug.hostPath" -}}
{{- $key := index . 1 }}
{{- $given := get ((index . 0).Values.hostPaths | default dict) $key }}
{{- $given | default (get (include "gpuplug.defaultHostPaths" . | fromYaml) $key) | clean | quote }}
{{- end }}

{{/* Not empty if that one of hostPaths needs a volume of its own. The volume `etc` has the others. */}}
{{- define "gpuplug.isOutsideEtc" -}}
{{- if not (include "gpuplug.hostPath" . | hasPrefix "\"/etc/") }}true{{ end }}
{{- end }}

{{/* The static CDI folder and the assignments. Takes the chart's context, and whether the container is the agent. */}}
{{- define "gpuplug.etcMounts" }}
{{- $root := index . 0 }}
{{- $isAgent := index . 1 }}
{{- $static := include "gpuplug.hostPath" (list $root "cdiStatic") }}
- {name: etc, mountPath: /host-etc{{ if not $isAgent }}, readOnly: true{{ end }}}
{{- if include "gpuplug.hasStaticCdiVolume" $root }}
- {name: cdi-static, mountPath: {{ $static }}{{ if not $isAgent }}, readOnly: true{{ end }}}
{{- end }}
{{- if and $isAgent (include "gpuplug.isOutsideEtc" (list $root "config")) }}
- {name: assignments, mountPath: {{ include "gpuplug.hostPath" (list $root "config") }}}
{{- end }}
{{- end }}

{{- define "gpuplug.hasStaticCdiVolume" -}}
{{- if ne (include "gpuplug.hostPath" (list . "cdiStatic")) (include "gpuplug.hostPath" (list . "cdi")) }}
{{- include "gpuplug.isOutsideEtc" (list . "cdiStatic") }}
{{- end }}
{{- end }}

{{/* What every container mounts. gpuplug's folders are where the host has them, because specs name files in them. */}}
{{- define "gpuplug.commonMounts" -}}
- {name: host, mountPath: /host, readOnly: true, mountPropagation: {{ .Values.hostRootPropagation | quote }}}
{{- if .Values.nvidiaDriverRoot }}
- {name: driver-root, mountPath: /driver-root, readOnly: true, mountPropagation: {{ .Values.hostRootPropagation | quote }}}
{{- end }}
- {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
- {name: state, mountPath: {{ include "gpuplug.hostPath" (list . "state") }}}
- {name: run, mountPath: {{ include "gpuplug.hostPath" (list . "run") }}}
{{- if include "gpuplug.configMap" . }}
- {name: configs, mountPath: /available-configs, readOnly: true}
{{- end }}
{{- end }}

{{/* Takes the chart's context and the MPS root. The container mounts a tmpfs for MPS pods, which must reach the host. */}}
{{- define "gpuplug.mpsRootMounts" -}}
{{- $shared := ne (index . 0).Values.hostRootPropagation "None" -}}
- {name: mps, mountPath: {{ index . 1 | quote }}{{ if $shared }}, mountPropagation: Bidirectional{{ end }}}
- {name: mps-shm, mountPath: /dev/shm{{ if $shared }}, mountPropagation: HostToContainer{{ end }}}
{{- end }}

{{- define "gpuplug.pluginMounts" }}
{{- include "gpuplug.commonMounts" . | nindent 0 }}
- {name: cdi, mountPath: {{ include "gpuplug.hostPath" (list . "cdi") }}}
{{- include "gpuplug.etcMounts" (list . false) }}
{{- end }}

{{- define "gpuplug.agentMounts" }}
{{- include "gpuplug.commonMounts" . | nindent 0 }}
- {name: cdi, mountPath: {{ include "gpuplug.hostPath" (list . "cdi") }}}
{{- include "gpuplug.etcMounts" (list . true) }}
- {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
{{- if include "gpuplug.managesMig" . }}
- {name: dev, mountPath: /dev}
{{- end }}
{{- if include "gpuplug.migConfigMap" . }}
- {name: mig-config, mountPath: /mig-config, readOnly: true}
{{- end }}
{{- end }}

{{- define "gpuplug.draMounts" }}
{{- $mpsRoot := .Values.mps.root | default "/run/nvidia/mps" | clean }}
{{- $plugins := printf "%s/plugins" .Values.kubeletRootDir | clean }}
{{- $registry := printf "%s/plugins_registry" .Values.kubeletRootDir | clean }}
{{- include "gpuplug.commonMounts" . | nindent 0 }}
- {name: cdi, mountPath: {{ include "gpuplug.hostPath" (list . "cdi") }}}
{{- include "gpuplug.etcMounts" (list . false) }}
- {name: dra-socket, mountPath: {{ print $plugins "/gpu.nvidia.com" | quote }}}
- {name: plugins-registry, mountPath: {{ quote $registry }}}
- {name: sys, mountPath: /sys}
- {name: dev, mountPath: /dev}
{{- include "gpuplug.mpsRootMounts" (list . $mpsRoot) | nindent 0 }}
{{- end }}

{{- define "gpuplug.mpsMounts" }}
{{- $mpsRoot := .Values.mps.root | default "/run/nvidia/mps" | clean }}
{{- include "gpuplug.commonMounts" . | nindent 0 }}
{{- include "gpuplug.etcMounts" (list . false) }}
{{- include "gpuplug.mpsRootMounts" (list . $mpsRoot) | nindent 0 }}
{{- end }}

{{- define "gpuplug.volumes" }}
{{- $mpsRoot := .Values.mps.root | default "/run/nvidia/mps" | clean }}
{{- $plugins := printf "%s/plugins" .Values.kubeletRootDir | clean }}
{{- $registry := printf "%s/plugins_registry" .Values.kubeletRootDir | clean }}
{{- if include "gpuplug.dra" . }}
# The DRA driver's socket, which the kubelet dials by this path.
- name: dra-socket
  hostPath: {path: {{ print $plugins "/gpu.nvidia.com" | quote }}, type: DirectoryOrCreate}
# The folder in which the kubelet finds the driver.
- name: plugins-registry
  hostPath: {path: {{ quote $registry }}, type: DirectoryOrCreate}
# To bind a GPU to vfio-pci, and back.
- name: sys
  hostPath: {path: {{ include "gpuplug.hostPath" (list . "sys") }}, type: Directory}
{{- end }}
{{- if or (include "gpuplug.dra" .) (include "gpuplug.managesMig" .) }}
# The nodes of MIG instances and VFIO groups, which appear after the container has started.
- name: dev
  hostPath: {path: {{ include "gpuplug.hostPath" (list . "dev") }}, type: Directory}
{{- end }}
{{- if or (include "gpuplug.dra" .) (include "gpuplug.mps" .) }}
# The MPS daemons' pipes, and the memory that they share with their clients.
- name: mps
  hostPath: {path: {{ quote $mpsRoot }}, type: DirectoryOrCreate}
- name: mps-shm
  hostPath: {path: {{ print $mpsRoot "/shm" | quote }}, type: DirectoryOrCreate}
{{- end }}
# The driver's files, the device nodes and the container runtime's config. nvidia-modprobe runs in it.
- name: host
  hostPath: {path: {{ include "gpuplug.hostPath" (list . "root") }}, type: Directory}
{{- with .Values.nvidiaDriverRoot }}
- name: driver-root
  hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
{{- end }}
# The kubelet's socket and checkpoint, and the plugin's sockets.
- name: device-plugins
  hostPath: {path: {{ include "gpuplug.hostPath" (list . "devicePlugins") }}, type: DirectoryOrCreate}
# The plugin's CDI specs, which the container runtime reads, and those of holds where /etc is read-only.
- name: cdi
  hostPath: {path: {{ include "gpuplug.hostPath" (list . "cdi") }}, type: DirectoryOrCreate}
# /etc/cdi and /etc/gpuplug. They cannot be volumes themselves, since a read-only /etc may lack them.
- name: etc
  hostPath: {path: {{ include "gpuplug.hostPath" (list . "etc") }}, type: Directory}
{{- if include "gpuplug.hasStaticCdiVolume" . }}
# The CDI specs of holds, and those of NVIDIA's toolkit.
- name: cdi-static
  hostPath: {path: {{ include "gpuplug.hostPath" (list . "cdiStatic") }}, type: DirectoryOrCreate}
{{- end }}
# Who owns each GPU, and the holds that were made in the pod. It outlives the pod and a reboot.
- name: state
  hostPath: {path: {{ include "gpuplug.hostPath" (list . "state") }}, type: DirectoryOrCreate}
# The status and the holds' env files, for commands on the host.
- name: run
  hostPath: {path: {{ include "gpuplug.hostPath" (list . "run") }}, type: DirectoryOrCreate}
{{- if .Values.agent.enabled }}
{{- if include "gpuplug.isOutsideEtc" (list . "config") }}
# The holds that are wanted.
- name: assignments
  hostPath: {path: {{ include "gpuplug.hostPath" (list . "config") }}, type: DirectoryOrCreate}
{{- end }}
# The kubelet's account of which pod has which GPU. The folder, since the socket is made again at each start.
- name: pod-resources
  hostPath: {path: {{ printf "%s/pod-resources" .Values.kubeletRootDir | clean | quote }}, type: DirectoryOrCreate}
{{- end }}
{{- with include "gpuplug.configMap" . }}
- name: configs
  configMap: {name: {{ quote . }}}
{{- end }}
{{- with include "gpuplug.migConfigMap" . }}
# The MIG layouts. It is optional, because a missing ConfigMap would keep the device plugin from starting too.
- name: mig-config
  configMap: {name: {{ quote . }}, optional: true}
{{- end }}
{{- end }}

{{/* The variables that tell a container where those folders are, as a map. Takes the chart's context and its name. */}}
{{- define "gpuplug.pathEnv" }}
{{- $root := index . 0 }}
{{- $values := $root.Values }}
GPUPLUG_HOST_ROOT: /host
GPUPLUG_HOST_ETC: /host-etc
{{- $defaults := include "gpuplug.defaultHostPaths" . | fromYaml }}
{{- range $key, $name := dict "state" "STATE" "run" "RUN" "config" "CONFIG" "cdi" "CDI" "cdiStatic" "CDI_STATIC" }}
{{- $path := include "gpuplug.hostPath" (list $root $key) }}
{{- if ne $path (get $defaults $key | quote) }}
GPUPLUG_{{ $name }}_DIR: {{ $path }}
{{- end }}
{{- end }}
{{- if eq (index . 1) "agent" }}
GPUPLUG_HOLD_STORE: state
{{- end }}
{{- if eq (index . 1) "dra" }}
KUBELET_PLUGINS_DIRECTORY_PATH: {{ printf "%s/plugins" $values.kubeletRootDir | clean | quote }}
KUBELET_REGISTRAR_DIRECTORY_PATH: {{ printf "%s/plugins_registry" $values.kubeletRootDir | clean | quote }}
{{- end }}
{{- end }}
