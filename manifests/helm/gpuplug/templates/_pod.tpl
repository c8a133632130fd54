{{/* What the two DaemonSets, the plugin's and that for labels alone, have in common. */}}

{{/* Shows the warnings to those who use `helm template`, which prints no notes. */}}
{{- define "gpuplug.daemonSetHead" -}}
{{- range include "gpuplug.warnings" . | splitList "\n" | compact -}}
# Warning: {{ . }}
{{ end -}}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "gpuplug.metadata" . | nindent 2 }}
  namespace: {{ include "gpuplug.namespace" . | quote }}
spec:
  selector:
    matchLabels:
      {{- include "gpuplug.selector" . | nindent 6 }}
  updateStrategy:
    {{- include "gpuplug.updateStrategy" . | nindent 4 }}
{{- end }}

{{/*
The surge is no default in values.yaml, because Helm would merge it into the user's numbers, and Kubernetes allows only one
of the two above 0.
*/}}
{{- define "gpuplug.updateStrategy" -}}
{{- $strategy := .Values.updateStrategy | default dict }}
{{- $given := dict }}
{{- range $name, $number := $strategy.rollingUpdate | default dict }}
  {{- if not (kindIs "invalid" $number) }}{{ $_ := set $given $name $number }}{{ end }}
{{- end }}
{{- $surges := not (has (toString $given.maxSurge) (list "0" "0%" "<nil>")) }}
{{- $hostNetwork := include "gpuplug.hostNetwork" . }}
{{- if eq (toString $strategy.type) "OnDelete" -}}
type: OnDelete
{{- else if and $surges $hostNetwork }}
{{- fail (printf "updateStrategy.rollingUpdate.maxSurge cannot go with %s: the new pod would wait for the old one's ports for ever; remove one of the two" $hostNetwork) }}
{{- else if or $given $hostNetwork -}}
{{- $rolling := mergeOverwrite (dict "maxSurge" 0 "maxUnavailable" ($surges | ternary 0 1)) $given }}
{{- if eq $surges (not (has (toString $rolling.maxUnavailable) (list "0" "0%"))) }}
{{- fail "updateStrategy.rollingUpdate needs exactly one of maxSurge and maxUnavailable above 0" }}
{{- end -}}
type: RollingUpdate
rollingUpdate: {{ toJson $rolling }}
{{- else -}}
type: RollingUpdate
# The new pod starts beside the old one and stands by until that lets go, so the node is never without its GPUs.
rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
{{- end }}
{{- end }}

{{/* The value that puts the pod on the host's network, if one does. NVIDIA's chart has a pod for each. */}}
{{- define "gpuplug.hostNetwork" -}}
{{- $values := .Values }}
{{- if and $values.devicePlugin.enabled $values.devicePlugin.enableHostNetwork -}}
devicePlugin.enableHostNetwork
{{- else if and $values.gfd.enabled $values.gfd.enableHostNetwork -}}
gfd.enableHostNetwork
{{- else if and $values.devicePlugin.enabled (include "gpuplug.mps" .) $values.mps.enableHostNetwork -}}
mps.enableHostNetwork
{{- end }}
{{- end }}

{{/* Takes the chart's context and the container that kubectl picks. */}}
{{- define "gpuplug.podMetadata" -}}
{{- $root := index . 0 -}}
labels:
  {{- merge (include "gpuplug.selector" $root | fromYaml) (include "gpuplug.ownLabels" $root | fromYaml) | toYaml | nindent 2 }}
annotations:
  {{- merge (dict) ($root.Values.podAnnotations | default dict) (dict "kubectl.kubernetes.io/default-container" (index . 1)) | toYaml | nindent 2 }}
{{- end }}

{{- define "gpuplug.podFields" -}}
{{- with .Values.priorityClassName }}
# If this pod is evicted, the node has no GPUs.
priorityClassName: {{ quote . }}
{{- end }}
{{- with .Values.runtimeClassName }}
runtimeClassName: {{ quote . }}
{{- end }}
{{- range $field := list "imagePullSecrets" "nodeSelector" "affinity" "tolerations" }}
{{- with get $.Values $field }}
{{ $field }}:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}
{{- with .Values.podSecurityContext }}
securityContext:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- if include "gpuplug.hostNetwork" . }}
hostNetwork: true
dnsPolicy: ClusterFirstWithHostNet
{{- end }}
automountServiceAccountToken: false
{{- end }}

{{- define "gpuplug.pluginSecurity" -}}
{{- $security := .Values.securityContext | default dict | deepCopy }}
{{- if or (not $security) .Values.compatWithCPUManager }}
{{- $security = set (omit $security "allowPrivilegeEscalation") "privileged" true }}
{{- end }}
{{- toYaml $security }}
{{- end }}

{{/* Takes a security context. Not empty if it has CAP_SYS_ADMIN. */}}
{{- define "gpuplug.isAdmin" -}}
{{- $added := (.capabilities | default dict).add | default list }}
{{- if or .privileged (has "SYS_ADMIN" $added) (has "ALL" $added) }}true{{ end }}
{{- end }}

{{/* What a container asks of NVIDIA's runtime, as a map of variables. Takes the chart's context and its security context. */}}
{{- define "gpuplug.runtimeEnv" -}}
{{- $values := (index . 0).Values }}
{{- $security := index . 1 }}
{{- /* A runtime class means NVIDIA's runtime, which may be alone in knowing where the driver is. */}}
{{- $visible := and $security.privileged (not $values.runtimeClassName) | empty | ternary "all" "void" }}
{{- $visible = get ($values.env | default dict) "NVIDIA_VISIBLE_DEVICES" | default $visible }}
NVIDIA_VISIBLE_DEVICES: {{ quote $visible }}
{{- /* That runtime hides MIG instances unless it is asked for them, and fails a container that asks without CAP_SYS_ADMIN. */}}
{{- $mayUseMig := empty $values.migStrategy | ternary (include "gpuplug.configMap" (index . 0)) (ne (toString $values.migStrategy) "none") }}
{{- if and (eq (toString $visible) "all") $mayUseMig (include "gpuplug.isAdmin" $security) }}
NVIDIA_MIG_MONITOR_DEVICES: all
{{- end }}
{{- end }}

{{/* NVIDIA's values.yaml has noTimestamp under gfd, and its template reads it at the top. */}}
{{- define "gpuplug.labelEnv" -}}
GPUPLUG_LABELS: {{ empty .Values.gfd.enabled | ternary "none" "node" }}
GFD_NO_TIMESTAMP: {{ kindIs "invalid" .Values.gfd.noTimestamp | ternary .Values.noTimestamp .Values.gfd.noTimestamp | toJson }}
{{- end }}
