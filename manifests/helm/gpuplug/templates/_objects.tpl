{{/* The parts that the CRDs and the people's roles share. Their names are fixed, so a cluster has each of them once. */}}

{{- define "gpuplug.hasAgent" -}}
{{- if and .Values.devicePlugin.enabled .Values.agent.enabled }}true{{ end }}
{{- end }}

{{/*
Not empty if this release installs a shared object. Takes the chart's context, and the object's apiVersion, kind and name.
A Role is looked for in the namespace of the agent's pods.
Helm would fail on one that another release or kubectl has made. Without a cluster, `lookup` finds nothing.
*/}}
{{- define "gpuplug.installs" -}}
{{- $root := index . 0 }}
{{- if not (include "gpuplug.hasAgent" $root) }}
{{- else if not (kindIs "invalid" $root.Values.installCRDs) }}
  {{- if $root.Values.installCRDs }}true{{ end }}
{{- else }}
  {{- $within := eq (index . 2) "Role" | ternary (include "gpuplug.namespace" $root) "" }}
  {{- $found := lookup (index . 1) (index . 2) $within (index . 3) }}
  {{- $name := dig "metadata" "annotations" "meta.helm.sh/release-name" "" $found }}
  {{- $namespace := dig "metadata" "annotations" "meta.helm.sh/release-namespace" "" $found }}
  {{- if or (not $found) (and (eq $name $root.Release.Name) (eq $namespace $root.Release.Namespace)) }}true{{ end }}
{{- end }}
{{- end }}

{{/* Takes the chart's context and a CRD's plural. */}}
{{- define "gpuplug.installsCrd" -}}
{{- include "gpuplug.installs" (list (index . 0) "apiextensions.k8s.io/v1" "CustomResourceDefinition" (print (index . 1) ".gpuplug.dev")) }}
{{- end }}

{{/* Takes the name. Helm leaves the object behind: another release may need it, and a CRD would take every hold with it. */}}
{{- define "gpuplug.sharedMetadata" -}}
name: {{ . }}
labels: {app.kubernetes.io/part-of: gpuplug}
annotations: {helm.sh/resource-policy: keep}
{{- end }}

{{/* The start of a CRD, which the caller continues with the rest of its one version. Takes the kind. */}}
{{- define "gpuplug.crd" -}}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  {{- include "gpuplug.sharedMetadata" (print (lower .) "s.gpuplug.dev") | nindent 2 }}
spec:
  group: gpuplug.dev
  scope: Cluster
  names: {kind: {{ . }}, singular: {{ lower . }}, plural: {{ lower . }}s{{ if ne . "GPUReport" }}, categories: [gpuplug]{{ end }}}
  versions:
    - name: v1alpha1
      served: true
      storage: true
{{- end }}

{{/* Kubernetes 1.30 accepts the field and drops it, and earlier ones refuse it. The agent then filters by itself. */}}
{{- define "gpuplug.selectableByNode" -}}
{{- if include "gpuplug.since130" . -}}
selectableFields: [{jsonPath: .spec.nodeName}]
{{- end }}
{{- end }}

{{/* The schemas of fields that several kinds have. Their rules use only the CEL of Kubernetes 1.28. */}}

{{- define "gpuplug.nodeNameSchema" -}}
type: string
maxLength: 253
x-kubernetes-validations:
  - rule: self.matches('^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$')
    message: must name a Node, as `kubectl get nodes` lists them
{{- end }}

{{- define "gpuplug.conditionsSchema" -}}
type: array
x-kubernetes-list-type: map
x-kubernetes-list-map-keys: [type]
items:
  type: object
  required: [type, status]
  properties:
    type: {type: string, description: What the condition is about.}
    status: {type: string, enum: ["True", "False", Unknown], description: Whether it holds.}
    reason: {type: string, description: "Why, for programs."}
    message: {type: string, description: "Why, for people."}
    lastTransitionTime: {type: string, description: When its status last changed.}
{{- end }}

{{- define "gpuplug.blockersSchema" -}}
type: array
items:
  type: object
  properties:
    reason: {type: string, description: "The kind of blocker, such as PodsHoldDevices or Queued."}
    message: {type: string, description: What exactly is in the way.}
    until: {type: number, description: "The end of a grace period, in Unix time."}
    pids: {type: array, items: {type: integer}, description: The processes that must end.}
{{- end }}
