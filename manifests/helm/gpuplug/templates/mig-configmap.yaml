{{- with (.Values.migManager | default dict).config -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "gpuplug.migConfigMap" $ | quote }}
  namespace: {{ include "gpuplug.namespace" $ | quote }}
  labels:
    {{- include "gpuplug.selector" $ | nindent 4 }}
data:
  config.yaml: {{ kindIs "string" . | ternary . (toYaml .) | toJson }}
{{- end }}
