{{- if include "gpuplug.hasAgent" . }}
{{- $name := include "gpuplug.fullname" . | quote }}
{{- $namespace := include "gpuplug.namespace" . | quote }}
{{- $asNode := "" }}
{{- if .Values.agent.impersonateNode }}
{{- $asNode = "impersonate-on:associated-node:" }}
{{- $minor := include "gpuplug.kubeMinor" . }}
{{- if and $minor (lt (int $minor) 35) }}
{{- fail (printf "agent.impersonateNode needs Kubernetes 1.36, or 1.35 with the gate ConstrainedImpersonation, and this is %s; unset it" .Capabilities.KubeVersion.Version) }}
{{- end }}
{{- end -}}
# For the agent{{ if include "gpuplug.dra" . }} and the DRA driver{{ end }}. The plugin never calls the API server.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gpuplug.metadata" . | nindent 2 }}
  namespace: {{ $namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gpuplug.metadata" . | nindent 2 }}
rules:
  {{- if $asNode }}
  # To make the requests about pods as the node that the token names. A node reaches only its own pods.
  - {apiGroups: [authentication.k8s.io], resources: [nodes], verbs: ["impersonate:associated-node"]}
  {{- end }}
  # To tell whether a pod that was given a GPU still runs.
  - {apiGroups: [""], resources: [pods], verbs: ["{{ $asNode }}list", "{{ $asNode }}watch"]}
  {{- if include "gpuplug.evicts" . }}
  # To move pods off a GPU that a hold asks for. Disruption budgets apply.
  - {apiGroups: [""], resources: [pods/eviction], verbs: ["{{ $asNode }}create"]}
  # To tell those pods why. An admission policy confines it.
  - {apiGroups: [""], resources: [events], verbs: [create]}
  {{- end }}
  # To follow its own Node, which shows when a withdrawn GPU is no longer offered, and owns what is published about it.
  - {apiGroups: [""], resources: [nodes], verbs: [get, list, watch]}
  # To keep its Node's condition GpuUnhealthy. An admission policy confines this, and each write below, to its own node.
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  # To publish the node's status.
  - {apiGroups: [gpuplug.dev], resources: [gpunodes], verbs: [list, watch, create, update]}
  # To answer the node's GPUHolds, keep a finalizer on them, and delete those that have ended.
  - {apiGroups: [gpuplug.dev], resources: [gpuholds], verbs: [list, watch, patch, delete]}
  - {apiGroups: [gpuplug.dev], resources: [gpuholds/status], verbs: [update]}
  # To answer `doctor --node` and `support-bundle --node`, and delete the reports that nobody fetched.
  - {apiGroups: [gpuplug.dev], resources: [gpureports], verbs: [list, watch, delete]}
  - {apiGroups: [gpuplug.dev], resources: [gpureports/status], verbs: [patch]}
  {{- if .Values.gfd.enabled }}
  # To label its own node with what GPUs it has. An admission policy confines it.
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  {{- end }}
  {{- if include "gpuplug.managesMig" . }}
  # To tell how far its own node's MIG layout is, in the label nvidia.com/mig.config.state. An admission policy confines it.
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  {{- end }}
  {{- if .Values.fabric.enabled }}
  # To hear and answer the fabric controller, in annotations of its own node. An admission policy confines it.
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  {{- end }}
  {{- if include "gpuplug.dra" . }}
  # To publish the node's devices, and again when the kubelet removes them. An admission policy confines it.
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [get, list, watch, create, update, delete]}
  # To lay shares out on 1.34, and for `gpuplug doctor` to tell whether DRA serves nvidia.com/gpu.
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: [list]}
  # To read which devices a claim was given, for Prepare and to see that no pod has a GPU that leaves DRA.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "gpuplug.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gpuplug.metadata" . | nindent 2 }}
  namespace: default
rules:
  # To post the node's journal. The Events of a Node and of a GPUHold live in this namespace.
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "gpuplug.metadata" . | nindent 2 }}
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $namespace }}}
{{- end }}
