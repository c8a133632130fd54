{{- range $role := list "gpuplug-viewer" "gpuplug-operator" }}
{{- if include "gpuplug.installs" (list $ "rbac.authorization.k8s.io/v1" "ClusterRole" $role) }}
---
# For people who use `kubectl gpuplug`. It is bound to nobody.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gpuplug.sharedMetadata" $role | nindent 2 }}
rules:
  - {apiGroups: [gpuplug.dev], resources: [gpuholds, gpunodes], verbs: [get, list, watch]}
  # To read a node's journal, and to tell whether its agent still runs.
  - {apiGroups: [""], resources: [events, nodes, pods], verbs: [get, list, watch]}
  # For `explain`, to tell why a pod gets no GPU.
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, resourceclaims, resourceclaimtemplates, resourceslices]
    verbs: [get, list]
  - {apiGroups: [apps], resources: [deployments], verbs: [get]}
  - {apiGroups: [batch], resources: [jobs], verbs: [get]}
  {{- if eq $role "gpuplug-operator" }}
  # To hold, cordon, drain, reset and release any GPU. A hold can evict any pod that has one.
  - {apiGroups: [gpuplug.dev], resources: [gpuholds], verbs: [create, update, patch, delete]}
  # To ask for the doctor's result or a support bundle, which has the logs of gpuplug.
  - {apiGroups: [gpuplug.dev], resources: [gpureports], verbs: [get, list, watch, create, delete]}
  {{- end }}
{{- end }}
{{- end }}
{{- if include "gpuplug.installs" (list . "rbac.authorization.k8s.io/v1" "Role" "gpuplug-top") }}
---
# For people who use `kubectl gpuplug top`, beside gpuplug-viewer. It is bound to nobody.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpuplug.sharedMetadata" "gpuplug-top" | nindent 2 }}
  namespace: {{ include "gpuplug.namespace" . | quote }}
rules:
  # To read an agent's figures. RBAC cannot select pods by label, so this reaches every port of every pod in the namespace.
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
{{- end }}
