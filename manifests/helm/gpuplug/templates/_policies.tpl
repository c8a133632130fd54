{{/* The parts that the admission policies share. Their expressions use only the CEL of Kubernetes 1.30. */}}

{{/* Not empty from Kubernetes 1.30. A Helm that was built without a version assumes 1.20 when it has no cluster. */}}
{{- define "gpuplug.since130" -}}
{{- if semverCompare ">=1.30.0-0 || 1.20.0" .Capabilities.KubeVersion.Version }}true{{ end }}
{{- end }}

{{/* Not empty if the policies are installed. From 1.30 they are served, and a pod's token names its node. */}}
{{- define "gpuplug.policies" -}}
{{- if kindIs "invalid" .Values.admissionPolicies | ternary (include "gpuplug.since130" .) .Values.admissionPolicies }}true{{ end }}
{{- end }}

{{/* Takes a dict that describes a service account (name, namespace, labels). */}}
{{- define "gpuplug.userName" -}}
{{ printf "system:serviceaccount:%s:%s" .namespace .name | quote }}
{{- end }}

{{/*
A binding, and its policy up to `spec:`, which the caller continues.
Takes the account that they are named after, the end of their name, and the rest of the binding's spec.
*/}}
{{- define "gpuplug.policyHead" -}}
{{- $account := index . 0 }}
{{- $name := printf "%s-%s" $account.name (index . 1) | quote -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels:
    {{- $account.labels | nindent 4 }}
spec:
  policyName: {{ $name }}
  {{- index . 2 | nindent 2 }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels:
    {{- $account.labels | nindent 4 }}
spec:
{{- end }}

{{/* The start of a policy that confines an account. Takes the account, the group, and one or more resources. */}}
{{- define "gpuplug.policy" -}}
{{- $account := index . 0 -}}
{{ include "gpuplug.policyHead" (list $account (index . 2 | replace "/" "-") "validationActions: [Deny]") }}
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [{{ index . 1 | quote }}], apiVersions: ["*"], resources: [{{ slice . 2 | join ", " }}], operations: ["*"]}
  matchConditions:
    - name: account
      expression: request.userInfo.username == {{ include "gpuplug.userName" $account }}
{{- end }}

{{/* The variable `node`: the node that the token names, or "". */}}
{{- define "gpuplug.tokenNode" -}}
- name: node
  expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("")
{{- end }}

{{- define "gpuplug.tokenNamesNode" -}}
- expression: variables.node != ""
  reason: Forbidden
  message: the token names no node; use a pod's token, or one from `kubectl create token --bound-object-kind Node`
{{- end }}

{{/* The variables `labels` and `annotations`: the keys that a write adds, changes or removes. */}}
{{- define "gpuplug.changedKeys" -}}
{{- range list "labels" "annotations" }}
- {name: old{{ title . }}, expression: "oldObject.metadata.?{{ . }}.orValue({})"}
- {name: new{{ title . }}, expression: "object.metadata.?{{ . }}.orValue({})"}
- name: {{ . }}
  expression: >-
    variables.new{{ title . }}.filter(key, variables.new{{ title . }}[?key] != variables.old{{ title . }}[?key]) +
    variables.old{{ title . }}.filter(key, !(key in variables.new{{ title . }}))
{{- end }}
{{- end }}

{{/* The API server itself keeps a Node's status and the rest of its metadata, apart from managedFields. */}}
{{- define "gpuplug.restOfNodeStays" -}}
- expression: >-
    object.?spec == oldObject.?spec &&
    object.metadata.?finalizers == oldObject.metadata.?finalizers &&
    object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
    object.metadata.?generateName == oldObject.metadata.?generateName
  reason: Forbidden
  message: gpuplug may not change a Node's spec, finalizers, owner references or generateName
{{- end }}

{{/* The variable `slices`: the ResourceSlice before and after a write. A create or a delete has only one of them. */}}
{{- define "gpuplug.writtenSlices" -}}
- name: slices
  expression: "[oldObject, object].filter(slice, slice != null)"
{{- end }}
