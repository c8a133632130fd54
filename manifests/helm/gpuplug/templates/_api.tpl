{{/* How the pod's containers reach the API server. */}}

{{/* Not empty if the pod has a service account: for the agent, or else for the daemon that writes labels alone. */}}
{{- define "gpuplug.hasAccount" -}}
{{- if empty .Values.devicePlugin.enabled | ternary .Values.gfd.enabled .Values.agent.enabled }}true{{ end }}
{{- end }}

{{/* For the containers that call it. The pod has no automatic mount, which would reach every container. */}}
{{- define "gpuplug.apiMount" -}}
- {name: api-access, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
{{- end }}

{{/* The files of Kubernetes' automatic mount. The token is bound to the pod, and so names the node. */}}
{{- define "gpuplug.apiVolume" -}}
{{- if include "gpuplug.hasAccount" . -}}
- name: api-access
  projected:
    sources:
      - serviceAccountToken: {path: token, expirationSeconds: 3600}
      - configMap:
          name: kube-root-ca.crt
          items: [{key: ca.crt, path: ca.crt}]
      - downwardAPI:
          items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
{{- end }}
{{- end }}

{{/* Not empty if the agent may evict. `helm upgrade --reuse-values` from a release without the value gives none. */}}
{{- define "gpuplug.evicts" -}}
{{- if or .Values.agent.evict (kindIs "invalid" .Values.agent.evict) }}true{{ end }}
{{- end }}

{{/* The variables about the API server, as a map. Takes the chart's context and the container's name. */}}
{{- define "gpuplug.apiEnv" -}}
{{- $root := index . 0 }}
{{- $container := index . 1 }}
{{- if and (eq $container "agent") (not (include "gpuplug.evicts" $root)) }}
GPUPLUG_NO_EVICTION: true
{{- end }}
{{- if and (has $container (list "agent" "dra")) $root.Values.agent.impersonateNode }}
GPUPLUG_IMPERSONATE_NODE: true
{{- end }}
{{- end }}
