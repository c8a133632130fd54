{{- /* `helm upgrade --reuse-values` from a release without these values gives none, so each default is repeated here. */}}
{{- $monitor := .Values.podMonitor | default dict }}
{{- $rule := .Values.prometheusRule | default dict }}
{{- $dashboard := .Values.grafanaDashboard | default dict }}
{{- $name := include "gpuplug.fullname" . }}
{{- $namespace := include "gpuplug.namespace" . }}
{{- $selector := include "gpuplug.selector" . }}
{{- if $monitor.enabled }}
---
{{ include "gpuplug.podMonitorHead" (list $monitor $name $namespace $selector) }}
  podMetricsEndpoints:
    {{- range include "gpuplug.containerNames" . | splitList "\n" | compact }}
    {{- include "gpuplug.endpoint" (list $monitor . "/metrics") | nindent 4 }}
    {{- end }}
    {{- if and (include "gpuplug.hasAgent" .) (ne (toString $monitor.gpuMetrics) "false") }}
    {{- $honor := ne (toString $monitor.honorLabels) "false" }}
    {{- include "gpuplug.endpoint" (list $monitor "agent" "/metrics/gpus") | nindent 4 }}
      honorLabels: {{ $honor }}
      relabelings:
        # Otherwise both of the agent's routes would write to one series `up`.
        - {action: replace, targetLabel: endpoint, replacement: gpu-metrics}
        {{- if $honor }}
        # Otherwise a GPU that no pod has would seem to be used by gpuplug's pod.
        - {action: labeldrop, regex: namespace|pod|container}
        {{- end }}
      {{- if eq (toString $monitor.dcgmMetrics) "false" }}
      metricRelabelings:
        - {action: drop, sourceLabels: [__name__], regex: DCGM_.*}
      {{- end }}
    {{- end }}
{{- if .Values.fabric.enabled }}
---
{{ include "gpuplug.podMonitorHead" (list $monitor (include "gpuplug.fabricName" .) .Values.fabric.namespace (include "gpuplug.fabricSelector" .)) }}
  podMetricsEndpoints:
    {{- include "gpuplug.endpoint" (list $monitor "fabric" "/metrics") | nindent 4 }}
{{- end }}
{{- end }}
{{- if $rule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ quote $name }}
  namespace: {{ $rule.namespace | default $namespace | quote }}
  labels:
    {{- include "gpuplug.textMap" (list (fromYaml $selector) $rule.labels) | nindent 4 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | trim | nindent 2 }}
{{- end }}
{{- if $dashboard.enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ print $name "-dashboard" | quote }}
  namespace: {{ $dashboard.namespace | default $namespace | quote }}
  labels:
    {{- include "gpuplug.textMap" (list (fromYaml $selector) (dict "grafana_dashboard" "1") $dashboard.labels) | nindent 4 }}
  {{- with $dashboard.annotations }}
  annotations:
    {{- include "gpuplug.textMap" (list .) | nindent 4 }}
  {{- end }}
data:
  gpuplug.json: |
    {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
