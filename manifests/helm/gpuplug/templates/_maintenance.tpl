{{/* MIG layouts and repairs. `helm upgrade --reuse-values` from a release without migManager and autoRepair gives neither. */}}

{{/* Not empty if the agent makes MIG layouts. */}}
{{- define "gpuplug.managesMig" -}}
{{- if (.Values.migManager | default dict).enabled }}true{{ end }}
{{- end }}

{{/* The ConfigMap that has mig-parted's file, if there is one. */}}
{{- define "gpuplug.migConfigMap" -}}
{{- $mig := .Values.migManager | default dict }}
{{- if $mig.config }}{{ include "gpuplug.fullname" . }}-mig{{ else }}{{ $mig.configMap | default "" }}{{ end }}
{{- end }}

{{/* The agent's variables, as JSON. The file is named even while the manager is off, for `gpuplug mig plan`. */}}
{{- define "gpuplug.maintenanceEnv" -}}
{{- $mig := .Values.migManager | default dict }}
{{- $repair := .Values.autoRepair | default dict }}
{{- /* Where NVIDIA's runtime gives the GPUs, it hides the driver's capabilities for MIG unless it is asked for them. */}}
{{- $runtime := include "gpuplug.runtimeEnv" (list . (dict "privileged" true)) | fromYaml }}
{{- $asksRuntime := and $mig.enabled (eq $runtime.NVIDIA_VISIBLE_DEVICES "all") }}
{{- $env := dict
  "GPUPLUG_MIG_MANAGER" (empty $mig.enabled | ternary nil true)
  "GPUPLUG_MIG_IF_BUSY" $mig.ifBusy
  "GPUPLUG_MIG_CONFIG_FILE" (include "gpuplug.migConfigMap" . | empty | ternary nil "/mig-config/config.yaml")
  "GPUPLUG_AUTO_REPAIR" (empty $repair.enabled | ternary nil true)
  "GPUPLUG_AUTO_REPAIR_LIMIT" $repair.limit
  "GPUPLUG_AUTO_REPAIR_MAX_FAULTY" $repair.maxFaulty
}}
{{- if $asksRuntime }}
  {{- $_ := set $env "NVIDIA_MIG_CONFIG_DEVICES" "all" }}
  {{- $_ := set $env "NVIDIA_MIG_MONITOR_DEVICES" "all" }}
{{- end }}
{{- toJson $env }}
{{- end }}

{{- define "gpuplug.checkMaintenance" -}}
{{- $mig := .Values.migManager | default dict }}
{{- $repair := .Values.autoRepair | default dict }}
{{- if and $mig.config $mig.configMap }}
  {{- fail "migManager.config and migManager.configMap are both set; keep one" }}
{{- end }}
{{- $given := dict
  "migManager.enabled" $mig.enabled
  "migManager.config" $mig.config
  "migManager.configMap" $mig.configMap
  "autoRepair.enabled" $repair.enabled
}}
{{- range $name, $value := $given }}
  {{- if and $value (not (include "gpuplug.hasAgent" $)) }}
    {{- fail (printf "%s needs devicePlugin.enabled and agent.enabled: the agent takes a GPU from its pods before it changes it; turn both on, or remove the value" $name) }}
  {{- end }}
{{- end }}
{{- end }}
