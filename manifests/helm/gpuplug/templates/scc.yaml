{{- with .Values.securityContextConstraints }}
{{- if not ($.Values.devicePlugin.enabled | ternary $.Values.agent.enabled $.Values.gfd.enabled) }}
{{- fail "securityContextConstraints needs agent.enabled: without the agent, the pod runs as the namespace's default account, which other pods share" }}
{{- end }}
{{- $name := include "gpuplug.fullname" $ }}
{{- $namespace := include "gpuplug.namespace" $ | quote -}}
# OpenShift admits a privileged pod with the host's folders only if its account may use such an SCC.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ print $name "-scc" | quote }}
  namespace: {{ $namespace }}
rules:
  - {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [{{ quote . }}], verbs: [use]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ print $name "-scc" | quote }}
  namespace: {{ $namespace }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ print $name "-scc" | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ quote $name }}, namespace: {{ $namespace }}}
{{- end }}
