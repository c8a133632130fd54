{{- if include "gpuplug.dra" . }}
{{- range $name, $type := dict "gpu.nvidia.com" "gpu" "mig.nvidia.com" "mig" "vfio.gpu.nvidia.com" "vfio" }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $name }}
  labels:
    {{- include "gpuplug.selector" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == '{{ $type }}'
  {{- if and (eq $type "gpu") $.Values.dra.extendedResourceName }}
  extendedResourceName: {{ quote $.Values.dra.extendedResourceName }}
  {{- end }}
{{- end }}
{{- end }}
