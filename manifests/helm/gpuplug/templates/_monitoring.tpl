{{/* Takes a list of maps, of which the last wins. Helm reads a label such as 1 as a number, which Kubernetes refuses. */}}
{{- define "gpuplug.textMap" -}}
{{- $texts := dict }}
{{- range . }}
  {{- range $key, $value := . | default dict }}
    {{- if kindIs "invalid" $value }}
      {{- $_ := unset $texts $key }}
    {{- else }}
      {{- $_ := set $texts $key (kindIs "string" $value | ternary $value (toJson $value)) }}
    {{- end }}
  {{- end }}
{{- end }}
{{- toYaml $texts }}
{{- end }}

{{/* The start of a PodMonitor, up to its endpoints. Takes its values, its name, and the pods' namespace and selector. */}}
{{- define "gpuplug.podMonitorHead" -}}
{{- $monitor := index . 0 }}
{{- $namespace := index . 2 }}
{{- $selector := index . 3 -}}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ index . 1 | quote }}
  namespace: {{ $monitor.namespace | default $namespace | quote }}
  labels:
    {{- include "gpuplug.textMap" (list (fromYaml $selector) $monitor.labels) | nindent 4 }}
spec:
  namespaceSelector:
    matchNames: [{{ quote $namespace }}]
  selector:
    matchLabels:
      {{- $selector | nindent 6 }}
{{- end }}

{{/* Takes the PodMonitor's values, a container's name and a path. */}}
{{- define "gpuplug.endpoint" -}}
- port: {{ index . 1 }}-metrics
  path: {{ index . 2 }}
  {{- with (index . 0).interval }}
  interval: {{ quote . }}
  {{- end }}
{{- end }}

{{/* The containers of the DaemonSet's pod, one on each line. */}}
{{- define "gpuplug.containerNames" -}}
{{- if .Values.devicePlugin.enabled }}
plugin
{{ if .Values.agent.enabled }}agent{{ end }}
{{ if include "gpuplug.dra" . }}dra{{ end }}
{{ if include "gpuplug.mps" . }}mps{{ end }}
{{- else }}
labels
{{- end }}
{{- end }}
