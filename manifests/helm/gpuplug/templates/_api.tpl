{{/* How the pod's containers reach the API server. */}}

{{- define "gpuplug.apiMount" }}{{ end }}

{{- define "gpuplug.apiVolume" }}{{ end }}

{{/* The variables about the API server, as a map. Takes the chart's context and the container's name. */}}
{{- define "gpuplug.apiEnv" }}{{ end }}
