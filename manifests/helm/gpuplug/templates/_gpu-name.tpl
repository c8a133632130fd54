{{/*
Who serves the pods that ask for nvidia.com/gpu.

From Kubernetes 1.35 the plugin and a DeviceClass can have that name together: the scheduler uses DRA on each node where
the plugin offers none. On 1.34 the plugin needs another name, and the Node has to forget this one. The chart renames
the plugin's resource only for a user who sets dra.extendedResourceName, because it cannot see whether the cluster has
the gate DRAExtendedResource, and without the gate a rename would leave the name to nobody.
*/}}

{{/* Not empty if the user has named no resource, and DRA takes the GPUs that the plugin would offer. */}}
{{- define "gpuplug.defaultsToGpuName" -}}
{{- if and (include "gpuplug.dra" .) (kindIs "invalid" .Values.dra.extendedResourceName) (eq .Values.dra.unassigned "dra") }}true{{ end }}
{{- end }}

{{/* The name of another DeviceClass that has nvidia.com/gpu, if any. `helm template` finds none. */}}
{{- define "gpuplug.otherClassWithGpuName" -}}
{{- $found := "" }}
{{- if .Capabilities.APIVersions.Has "resource.k8s.io/v1/DeviceClass" }}
  {{- range (lookup "resource.k8s.io/v1" "DeviceClass" "" "").items }}
    {{- if and (ne .metadata.name "gpu.nvidia.com") (eq (dig "spec" "extendedResourceName" "" .) "nvidia.com/gpu") }}
      {{- $found = .metadata.name }}
    {{- end }}
  {{- end }}
{{- end }}
{{- $found }}
{{- end }}

{{/* The resource that the DeviceClass gpu.nvidia.com serves, if any. The default gives way to another class. */}}
{{- define "gpuplug.extendedResourceName" -}}
{{- if include "gpuplug.defaultsToGpuName" . }}
  {{- if not (include "gpuplug.otherClassWithGpuName" .) }}nvidia.com/gpu{{ end }}
{{- else if include "gpuplug.dra" . }}
  {{- .Values.dra.extendedResourceName | default "" }}
{{- end }}
{{- end }}

{{/* Not empty if the user has given nvidia.com/gpu to DRA by name. */}}
{{- define "gpuplug.asksForGpuName" -}}
{{- if and (include "gpuplug.dra" .) (eq (toString .Values.dra.extendedResourceName) "nvidia.com/gpu") }}true{{ end }}
{{- end }}

{{/* Not empty if the plugin's resource is nvidia.com/gpu-plugin. Only 1.34 needs that, but pods ask for the name, so it never ends by itself. */}}
{{- define "gpuplug.renamesPlugin" -}}
{{- if and (include "gpuplug.asksForGpuName" .) (ne (toString .Values.dra.renamePlugin) "false") }}true{{ end }}
{{- end }}

{{/* One line for each reason why pods that ask for nvidia.com/gpu may not get DRA's GPUs. */}}
{{- define "gpuplug.gpuNameWarnings" -}}
{{- $minor := include "gpuplug.kubeMinor" . | int }}
{{- $byDefault := include "gpuplug.defaultsToGpuName" . }}
{{- $other := "" }}
{{- if or $byDefault (include "gpuplug.asksForGpuName" .) }}{{ $other = include "gpuplug.otherClassWithGpuName" . }}{{ end }}
{{- if and $other $byDefault }}
The DeviceClass {{ $other }} has the name nvidia.com/gpu, so gpu.nvidia.com does not get it. If that is meant, set dra.extendedResourceName="". If not, take the name from that class and upgrade again.
{{- else if $other }}
The DeviceClass {{ $other }} has the name nvidia.com/gpu too, and the scheduler uses only one class. Take the name from one of them.
{{- else if and $byDefault (eq $minor 34) }}
On Kubernetes 1.34, new pods that ask for nvidia.com/gpu stay Pending once DRA has the GPUs. To keep them running, set dra.unassigned=kubernetes, or turn on the cluster's gate DRAExtendedResource and set dra.extendedResourceName=nvidia.com/gpu. If every pod uses claims, set dra.extendedResourceName="".
{{- end }}
{{- end }}
