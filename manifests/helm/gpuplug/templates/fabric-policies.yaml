{{- if and .Values.fabric.enabled (include "gpuplug.policies" .) }}
{{- $account := dict "name" (include "gpuplug.fabricName" .) "namespace" .Values.fabric.namespace "labels" (include "gpuplug.fabricSelector" .) }}
---
{{ include "gpuplug.policy" (list $account "" "nodes") }}
  # The fabric controller may change only its own annotation of a Node. So it cannot answer in the agent's place.
  variables:
    {{- include "gpuplug.changedKeys" . | trim | nindent 4 }}
  validations:
    - expression: size(variables.labels) == 0 && variables.annotations.all(key, key == "gpuplug.dev/fabric")
      reason: Forbidden
      message: the fabric controller may change no label, and only the annotation gpuplug.dev/fabric
    {{- include "gpuplug.restOfNodeStays" . | nindent 4 }}
---
{{ include "gpuplug.policy" (list $account "" "events") }}
  # The fabric controller may post Events only about Nodes.
  validations:
    - expression: object.involvedObject.?kind.orValue("") == "Node"
      reason: Forbidden
      message: the fabric controller may post Events only about Nodes
---
{{ include "gpuplug.policy" (list $account "resource.k8s.io" "resourceslices") }}
  # The fabric controller may write only the ResourceSlices of its pools. A dry run probes the cluster's features.
  variables:
    {{- include "gpuplug.writtenSlices" . | nindent 4 }}
  validations:
    - expression: >-
        request.?dryRun.orValue(false) || variables.slices.all(slice,
          slice.spec.driver == "gpu.nvidia.com" && slice.spec.?nodeName.orValue("") == "" &&
          slice.spec.pool.name.startsWith("fabric.") && slice.metadata.name.startsWith("fabric."))
      reason: Forbidden
      message: the fabric controller may write only the slices of its own pools, fabric.* of gpu.nvidia.com
---
{{ include "gpuplug.policy" (list $account "resource.k8s.io" "resourceclaims/status") }}
  # In a claim's status, the fabric controller may change only the entries of its own devices.
  variables:
    - name: foreignDevices
      expression: >-
        [oldObject, object].map(claim, claim.?status.?devices.orValue([]).filter(device,
          device.driver != "gpu.nvidia.com" || !device.pool.startsWith("fabric.")))
  validations:
    - expression: >-
        object.?status.?allocation == oldObject.?status.?allocation &&
        object.?status.?reservedFor == oldObject.?status.?reservedFor &&
        variables.foreignDevices[0] == variables.foreignDevices[1]
      reason: Forbidden
      message: the fabric controller may change only the status of a claim's fabric devices
{{- end }}
