{{- if and (include "gpuplug.hasAccount" .) (include "gpuplug.policies" .) }}
{{- $account := dict "name" (include "gpuplug.fullname" .) "namespace" (include "gpuplug.namespace" .) "labels" (include "gpuplug.selector" .) }}
{{- /*
Whole names, because the admin's labels share their prefixes: gpu.present, gpu.deploy.*, mig.config.
tests/deploy/test_policy_labels.py compares them with the labels that the code makes.
*/}}
{{- $ownLabels := list
  "(gpu|mig-.+)[.](product|count|replicas|sharing-strategy|memory|multiprocessors)"
  "(gpu|mig-.+)[.](slices[.](gi|ci)|engines[.](copy|decoder|encoder|jpeg|ofa))"
  "gpu[.](machine|mode|clique|family|compute[.](major|minor))"
  "cuda[.](driver|runtime)(-version)?[.](major|minor|rev|revision|full)"
  "(mig[.]capable|mig[.]strategy|mps[.]capable|vgpu[.]present|gfd[.]timestamp)"
  "mig[.]config[.]state"
}}
---
{{ include "gpuplug.policy" (list $account "" "nodes") }}
  # A node's token may change only its own Node, and there only gpuplug's labels and the agent's annotations.
  variables:
    {{- include "gpuplug.tokenNode" . | nindent 4 }}
    {{- include "gpuplug.changedKeys" . | trim | nindent 4 }}
    - name: foreignLabels
      expression: |-
        variables.labels.filter(key, ![
          {{- range $ownLabels }}
          "^nvidia[.]com/{{ . }}$",
          {{- end }}
        ].exists(own, key.matches(own)))
    - name: foreignAnnotations
      expression: >-
        variables.annotations.filter(key,
          !(key in ["gpuplug.dev/labels", "gpuplug.dev/fabric-echo", "gpuplug.dev/mig-state"]))
  validations:
    {{- include "gpuplug.tokenNamesNode" . | nindent 4 }}
    - expression: object.metadata.name == variables.node
      reason: Forbidden
      messageExpression: '"the token of node " + variables.node + " may change no other Node"'
    - expression: size(variables.foreignLabels) == 0
      reason: Forbidden
      messageExpression: '"the label " + variables.foreignLabels[0] + " does not belong to gpuplug"'
    - expression: size(variables.foreignAnnotations) == 0
      reason: Forbidden
      messageExpression: '"the annotation " + variables.foreignAnnotations[0] + " does not belong to the agent"'
    {{- include "gpuplug.restOfNodeStays" . | nindent 4 }}
---
{{ include "gpuplug.policy" (list $account "" "events") }}
  # A node's token may post Events about its own Node. Under that node's name, it may also tell of holds and evictions.
  variables:
    {{- include "gpuplug.tokenNode" . | nindent 4 }}
    - name: kind
      expression: object.involvedObject.?kind.orValue("")
    - name: signed
      expression: object.?source.?component.orValue("") == "gpuplug" && object.?source.?host.orValue("") == variables.node
  validations:
    {{- include "gpuplug.tokenNamesNode" . | nindent 4 }}
    - expression: >-
        variables.kind == "Pod" ? variables.signed && string(object.?reason.orValue("")) in ["EvictedForHold", "EvictedForGpuMove"] :
        request.namespace == "default" && (variables.kind == "GPUHold" ? variables.signed :
          variables.kind == "Node" && object.involvedObject.?name.orValue("") == variables.node)
      reason: Forbidden
      messageExpression: >-
        "the token of node " + variables.node + " may post Events only about that Node or, with that node as their source, " +
        "about a GPUHold or a pod's eviction"
{{- if include "gpuplug.dra" . }}
---
{{ include "gpuplug.policy" (list $account "resource.k8s.io" "resourceslices") }}
  # A node's token may write only that node's ResourceSlices of gpuplug's driver.
  variables:
    {{- include "gpuplug.tokenNode" . | nindent 4 }}
    {{- include "gpuplug.writtenSlices" . | nindent 4 }}
    # A delete may remove what another release or NVIDIA's driver has left, and a dry run probes the cluster's features.
    - name: stored
      expression: object != null && !request.?dryRun.orValue(false)
  validations:
    {{- include "gpuplug.tokenNamesNode" . | nindent 4 }}
    - expression: >-
        variables.slices.all(slice,
          slice.spec.driver == "gpu.nvidia.com" && slice.spec.?nodeName.orValue("") == variables.node)
      reason: Forbidden
      messageExpression: '"the token of node " + variables.node + " may write only its own slices of gpu.nvidia.com"'
    # With another's pool a slice could outdate that pool, and with another's name keep it from being published.
    # The driver shortens a node's name of over 160 characters.
    - expression: >-
        !variables.stored || object.spec.pool.name == variables.node &&
        (size(variables.node) > 160 || object.metadata.name.startsWith(variables.node + "-gpu.nvidia.com-"))
      reason: Forbidden
      messageExpression: '"a slice of node " + variables.node + " and its pool must be named after that node"'
    - expression: >-
        !variables.stored || object.metadata.?labels[?"app.kubernetes.io/managed-by"].orValue("") != "gpuplug-fabric"
      reason: Forbidden
      message: a node's slice may not have the label by which the fabric controller finds its own
{{- end }}
{{- end }}
