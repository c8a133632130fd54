{{- if include "gpuplug.dra" . }}
{{- range $name, $type := dict "gpu.nvidia.com" "gpu" "mig.nvidia.com" "mig" "vfio.gpu.nvidia.com" "vfio" }}
{{- $resource := "" }}
{{- if eq $type "gpu" }}{{ $resource = include "gpuplug.extendedResourceName" $ }}{{ end }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuplug.selector" $ | nindent 4 }}
  {{- with $resource }}
  annotations:
    # Without the gate DRAExtendedResource the cluster drops extendedResourceName. By this, `gpuplug doctor` notices.
    gpuplug.dev/extended-resource-name: {{ quote . }}
  {{- end }}
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == '{{ $type }}'
  {{- with $resource }}
  extendedResourceName: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}
