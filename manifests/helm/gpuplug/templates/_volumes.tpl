{{/* Which folders of the host the pod mounts, and where each container finds them. */}}

{{/* What every container mounts. */}}
{{- define "gpuplug.commonMounts" -}}
- {name: host, mountPath: /host, readOnly: true, mountPropagation: {{ .Values.hostRootPropagation | quote }}}
{{- if .Values.nvidiaDriverRoot }}
- {name: driver-root, mountPath: /driver-root, readOnly: true, mountPropagation: {{ .Values.hostRootPropagation | quote }}}
{{- end }}
- {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
- {name: state, mountPath: /var/lib/gpuplug}
- {name: run, mountPath: /run/gpuplug}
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
- {name: cdi, mountPath: /var/run/cdi}
- {name: cdi-static, mountPath: /etc/cdi, readOnly: true}
{{- end }}

{{- define "gpuplug.agentMounts" }}
{{- include "gpuplug.commonMounts" . | nindent 0 }}
- {name: cdi, mountPath: /var/run/cdi, readOnly: true}
- {name: cdi-static, mountPath: /etc/cdi}
- {name: assignments, mountPath: /etc/gpuplug}
- {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
{{- end }}

{{- define "gpuplug.draMounts" }}
{{- $mpsRoot := .Values.mps.root | default "/run/nvidia/mps" | clean }}
{{- $plugins := printf "%s/plugins" .Values.kubeletRootDir | clean }}
{{- $registry := printf "%s/plugins_registry" .Values.kubeletRootDir | clean }}
{{- include "gpuplug.commonMounts" . | nindent 0 }}
- {name: cdi, mountPath: /var/run/cdi}
- {name: cdi-static, mountPath: /etc/cdi, readOnly: true}
- {name: dra-socket, mountPath: {{ print $plugins "/gpu.nvidia.com" | quote }}}
- {name: plugins-registry, mountPath: {{ quote $registry }}}
- {name: sys, mountPath: /sys}
- {name: dev, mountPath: /dev}
{{- include "gpuplug.mpsRootMounts" (list . $mpsRoot) | nindent 0 }}
{{- end }}

{{- define "gpuplug.mpsMounts" }}
{{- $mpsRoot := .Values.mps.root | default "/run/nvidia/mps" | clean }}
{{- include "gpuplug.commonMounts" . | nindent 0 }}
- {name: cdi-static, mountPath: /etc/cdi, readOnly: true}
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
  hostPath: {path: /sys, type: Directory}
# The nodes of MIG instances and VFIO groups, which appear after the container has started.
- name: dev
  hostPath: {path: /dev, type: Directory}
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
  hostPath: {path: /, type: Directory}
{{- with .Values.nvidiaDriverRoot }}
- name: driver-root
  hostPath: {path: {{ quote . }}, type: DirectoryOrCreate}
{{- end }}
# The kubelet's socket and checkpoint, and the plugin's sockets.
- name: device-plugins
  hostPath: {path: /var/lib/kubelet/device-plugins, type: DirectoryOrCreate}
# The plugin's CDI specs, which the container runtime reads.
- name: cdi
  hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}
# The CDI specs of holds, and those of NVIDIA's toolkit.
- name: cdi-static
  hostPath: {path: /etc/cdi, type: DirectoryOrCreate}
# Who owns each GPU. It outlives the pod and a reboot.
- name: state
  hostPath: {path: /var/lib/gpuplug, type: DirectoryOrCreate}
# The status and the holds' env files, for commands on the host.
- name: run
  hostPath: {path: /run/gpuplug, type: DirectoryOrCreate}
{{- if .Values.agent.enabled }}
# The holds that are wanted.
- name: assignments
  hostPath: {path: /etc/gpuplug, type: DirectoryOrCreate}
# The kubelet's account of which pod has which GPU. The folder, since the socket is made again at each start.
- name: pod-resources
  hostPath: {path: {{ printf "%s/pod-resources" .Values.kubeletRootDir | clean | quote }}, type: DirectoryOrCreate}
{{- end }}
{{- with include "gpuplug.configMap" . }}
- name: configs
  configMap: {name: {{ quote . }}}
{{- end }}
{{- end }}

{{/* The variables that tell a container where those folders are, as a map. Takes the chart's context and its name. */}}
{{- define "gpuplug.pathEnv" }}
{{- $values := (index . 0).Values }}
GPUPLUG_HOST_ROOT: /host
{{- if eq (index . 1) "dra" }}
KUBELET_PLUGINS_DIRECTORY_PATH: {{ printf "%s/plugins" $values.kubeletRootDir | clean | quote }}
KUBELET_REGISTRAR_DIRECTORY_PATH: {{ printf "%s/plugins_registry" $values.kubeletRootDir | clean | quote }}
{{- end }}
{{- end }}
