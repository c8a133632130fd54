{{- if .Values.priorityClassQuota }}
{{- $classes := dict }}
{{- with .Values.priorityClassName }}
{{- $_ := set $classes (include "gpuplug.namespace" $) (list .) }}
{{- end }}
{{- if and .Values.fabric.enabled .Values.fabric.priorityClassName }}
{{- $others := get $classes .Values.fabric.namespace | default list }}
{{- $_ := set $classes .Values.fabric.namespace (append $others .Values.fabric.priorityClassName | uniq) }}
{{- end }}
{{- range $namespace, $names := $classes }}
---
# It limits nothing. GKE admits a pod of a system-critical class only where a quota covers that class.
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "gpuplug.metadata" $ | nindent 2 }}
  namespace: {{ quote $namespace }}
spec:
  hard: {pods: 1G}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: {{ toJson $names }}}
{{- end }}
{{- end }}
