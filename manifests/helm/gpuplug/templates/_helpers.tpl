{{- define "gpuplug.name" -}}
{{ .Values.nameOverride | default .Chart.Name | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "gpuplug.fullname" -}}
{{- $name := include "gpuplug.name" . }}
{{- $joined := contains $name .Release.Name | ternary .Release.Name (printf "%s-%s" .Release.Name $name) }}
{{- .Values.fullnameOverride | default $joined | trunc 63 | trimSuffix "-" }}
{{- end }}

{{- define "gpuplug.namespace" -}}
{{- $namespace := .Values.namespaceOverride | default .Release.Namespace }}
{{- if and (eq $namespace "default") (not .Values.allowDefaultNamespace) }}
{{- fail "the namespace is \"default\"; choose another with --namespace, or set allowDefaultNamespace=true" }}
{{- end }}
{{- $namespace }}
{{- end }}

{{- define "gpuplug.ownLabels" -}}
{{- dict "app.kubernetes.io/name" (include "gpuplug.name" .) "app.kubernetes.io/instance" .Release.Name | toYaml }}
{{- end }}

{{- define "gpuplug.selector" -}}
{{- with .Values.selectorLabelsOverride }}{{ toYaml . }}{{ else }}{{ include "gpuplug.ownLabels" . }}{{ end }}
{{- end }}

{{- define "gpuplug.metadata" -}}
name: {{ include "gpuplug.fullname" . | quote }}
labels:
  {{- include "gpuplug.selector" . | nindent 2 }}
{{- end }}

{{- define "gpuplug.fabricName" -}}
{{ include "gpuplug.fullname" . | trunc 56 | trimSuffix "-" }}-fabric
{{- end }}

{{/* Not the DaemonSet's labels, whose selector would match the controller's pods. */}}
{{- define "gpuplug.fabricSelector" -}}
app.kubernetes.io/name: gpuplug-fabric
app.kubernetes.io/instance: {{ quote .Release.Name }}
{{- end }}

{{- define "gpuplug.fabricMetadata" -}}
name: {{ include "gpuplug.fabricName" . | quote }}
labels:
  {{- include "gpuplug.fabricSelector" . | nindent 2 }}
{{- end }}

{{- define "gpuplug.configMap" -}}
{{- if and .Values.config.name .Values.config.map }}
{{- fail "config.name and config.map are both set; keep one" }}
{{- end }}
{{- if .Values.config.map }}{{ include "gpuplug.fullname" . }}-configs{{ else }}{{ .Values.config.name }}{{ end }}
{{- end }}

{{/* Not empty if the pod has the MPS container. */}}
{{- define "gpuplug.mps" -}}
{{- $possible := or .Values.config.name (toJson .Values.config.map | lower | contains "mps") }}
{{- if kindIs "invalid" .Values.mps.enabled | ternary $possible .Values.mps.enabled }}true{{ end }}
{{- end }}

{{/* Not empty if the pod has the DRA container. */}}
{{- define "gpuplug.dra" -}}
{{- if or .Values.dra.enabled .Values.fabric.enabled }}true{{ end }}
{{- end }}

{{/* The variables that every container of a DaemonSet gets, as JSON. null sets nothing. */}}
{{- define "gpuplug.sharedEnv" -}}
{{- $values := .Values }}
{{- $env := dict
  "DEVICE_DISCOVERY_STRATEGY" $values.deviceDiscoveryStrategy
  "NVIDIA_DRIVER_ROOT" $values.nvidiaDriverRoot
  "NVIDIA_DEV_ROOT" $values.nvidiaDevRoot
  "NVIDIA_CDI_HOOK_PATH" $values.cdi.nvidiaHookPath
  "CDI_FEATURE_FLAGS" $values.cdi.featureFlags
  "MIG_STRATEGY" $values.migStrategy
  "FAIL_ON_INIT_ERROR" $values.failOnInitError
  "DEVICE_LIST_STRATEGY" $values.deviceListStrategy
  "DEVICE_ID_STRATEGY" $values.deviceIDStrategy
  "PASS_DEVICE_SPECS" $values.compatWithCPUManager
  "GDRCOPY_ENABLED" $values.gdrcopyEnabled
  "GDS_ENABLED" $values.gdsEnabled
  "MOFED_ENABLED" $values.mofedEnabled
  "MPS_ROOT" $values.mps.root
  "GPUPLUG_LOG_LEVEL" $values.logLevel
  "GPUPLUG_LOG_FORMAT" $values.logFormat
  "GPUPLUG_EXCLUDE_DEVICES" $values.excludeDevices
  "GPUPLUG_CREATE_DEVICE_NODES" $values.createDeviceNodes
  "GPUPLUG_SIMULATE" $values.simulate
  "GPUPLUG_FABRIC" ($values.fabric.enabled | default nil)
}}
{{- if include "gpuplug.configMap" . }}
  {{- $_ := set $env "CONFIG_FILE_SRCDIR" "/available-configs" }}
  {{- $_ := set $env "DEFAULT_CONFIG" ($values.config.default | default nil) }}
  {{- $_ := set $env "FALLBACK_STRATEGIES" $values.config.fallbackStrategies }}
{{- end }}
{{- toJson $env }}
{{- end }}

{{/* A container's variables. Takes the chart's context, a dict of the container's own, and its name. */}}
{{- define "gpuplug.env" -}}
{{- $root := index . 0 }}
{{- $name := index . 2 }}
{{- $security := eq $name "plugin" | ternary (include "gpuplug.pluginSecurity" $root | fromYaml) (dict "privileged" true) }}
{{- $shared := include "gpuplug.sharedEnv" $root | fromJson }}
{{- $runtime := include "gpuplug.runtimeEnv" (list $root $security) | fromYaml }}
{{- $paths := include "gpuplug.pathEnv" (list $root $name) | fromYaml }}
{{- $api := include "gpuplug.apiEnv" (list $root $name) | fromYaml }}
{{- include "gpuplug.variables" (list $shared $runtime $paths $api (index . 1) $root.Values.env) }}
{{- end }}

{{/* Takes a list of dicts, of which the last wins. */}}
{{- define "gpuplug.variables" -}}
{{- $env := dict }}
{{- range . }}
  {{- range $name, $value := . }}{{ $_ := set $env $name $value }}{{ end }}
{{- end }}
{{- range $name, $value := $env }}
{{- if not (kindIs "invalid" $value) }}
{{- /* Helm reads every number as a float, and would print a large one with an exponent. */}}
{{- if kindIs "float64" $value }}{{ $value = toJson $value }}{{ end }}
- name: {{ $name | quote }}
  value: {{ if kindIs "slice" $value }}{{ join "," $value | quote }}{{ else }}{{ $value | quote }}{{ end }}
{{- end }}
{{- end }}
{{- end }}

{{- define "gpuplug.image" -}}
{{ printf "%s:%v" .Values.image.repository (.Values.image.tag | default "local") | quote }}
{{- end }}

{{/* Takes the chart's context and the container's port name and number. */}}
{{- define "gpuplug.container" -}}
{{- $image := (index . 0).Values.image -}}
image: {{ include "gpuplug.image" (index . 0) }}
imagePullPolicy: {{ $image.pullPolicy | quote }}
terminationMessagePolicy: FallbackToLogsOnError
ports:
  - {name: {{ index . 1 }}, containerPort: {{ index . 2 | int }}}
startupProbe:
  httpGet: {path: /healthz, port: {{ index . 1 }}}
  periodSeconds: 2
  timeoutSeconds: 2
  failureThreshold: 150
livenessProbe:
  httpGet: {path: /healthz, port: {{ index . 1 }}}
  periodSeconds: 20
  timeoutSeconds: 5
readinessProbe:
  httpGet: {path: /readyz, port: {{ index . 1 }}}
  periodSeconds: 5
  timeoutSeconds: 5
{{- end }}
