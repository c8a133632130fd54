{{- if and (include "gpuplug.hasAgent" .) (include "gpuplug.policies" .) }}
{{- $account := dict "name" (include "gpuplug.fullname" .) "namespace" (include "gpuplug.namespace" .) "labels" (include "gpuplug.selector" .) }}
{{- $rule := "apiGroups: [gpuplug.dev], apiVersions: [\"*\"], resources: [gpuholds]" }}
---
{{ include "gpuplug.policy" (list $account "" "nodes/status") }}
  # In its own Node's status, a node's token may change one condition. Such a write could also change the metadata.
  variables:
    {{- include "gpuplug.tokenNode" . | nindent 4 }}
    {{- include "gpuplug.changedKeys" . | trim | nindent 4 }}
    - name: statuses
      expression: "[oldObject, object].map(node, dyn(node.status))"
    - name: foreignConditions
      expression: variables.statuses.map(status, status.?conditions.orValue([]).filter(one, one.type != "GpuUnhealthy"))
  validations:
    {{- include "gpuplug.tokenNamesNode" . | nindent 4 }}
    - expression: object.metadata.name == variables.node
      reason: Forbidden
      messageExpression: '"the token of node " + variables.node + " may change no other Node"'
    - expression: >-
        size(variables.labels) == 0 && size(variables.annotations) == 0 &&
        variables.foreignConditions[0] == variables.foreignConditions[1] &&
        variables.statuses.all(status, status.all(field,
          field == "conditions" || variables.statuses[0][?field] == variables.statuses[1][?field]))
      reason: Forbidden
      message: through a Node's status, gpuplug may change only the condition GpuUnhealthy
    {{- include "gpuplug.restOfNodeStays" . | nindent 4 }}
---
{{ include "gpuplug.policy" (list $account "gpuplug.dev" "gpunodes") }}
  # A node's token may write only the GPUNode of that name.
  variables:
    {{- include "gpuplug.tokenNode" . | nindent 4 }}
  validations:
    {{- include "gpuplug.tokenNamesNode" . | nindent 4 }}
    - expression: "[oldObject, object].all(one, one == null || one.metadata.name == variables.node)"
      reason: Forbidden
      messageExpression: '"the token of node " + variables.node + " may write no other GPUNode"'
---
{{ include "gpuplug.policy" (list $account "gpuplug.dev" "gpuholds" "gpuholds/status" "gpureports" "gpureports/status") }}
  # A node's token may answer and delete what is asked of that node, and keep its finalizer there. It asks for nothing.
  variables:
    {{- include "gpuplug.tokenNode" . | nindent 4 }}
  validations:
    {{- include "gpuplug.tokenNamesNode" . | nindent 4 }}
    - expression: oldObject != null && oldObject.spec.nodeName == variables.node
      reason: Forbidden
      messageExpression: '"the token of node " + variables.node + " may only answer what is asked of that node"'
    - expression: >-
        request.operation != "UPDATE" || object.spec == oldObject.spec &&
        object.metadata.?labels == oldObject.metadata.?labels &&
        object.metadata.?annotations == oldObject.metadata.?annotations &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.metadata.?finalizers.orValue([]).filter(name, name != "gpuplug.dev/release") ==
        oldObject.metadata.?finalizers.orValue([]).filter(name, name != "gpuplug.dev/release")
      reason: Forbidden
      message: the agent may change only the status, and the finalizer gpuplug.dev/release
---
{{ include "gpuplug.policyHead" (list $account "hold-authors" "validationActions: [Deny]") }}
  # Nobody writes a GPUHold in another's name. The schema keeps requestedBy as it was created.
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - { {{- $rule }}, operations: [CREATE, UPDATE]}
  variables:
    - {name: caller, expression: request.userInfo.username}
    - {name: old, expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"}
    - {name: new, expression: "object.metadata.?annotations.orValue({})"}
  validations:
    - expression: oldObject != null || object.spec.?requestedBy.orValue(variables.caller) == variables.caller
      reason: Forbidden
      messageExpression: '"spec.requestedBy must be the caller; set it to " + variables.caller + ", or leave it out"'
    {{- range $who, $stamps := dict "changed-by" (list "changed-by" "changed-generation") "released-by" (list "released-by") }}
    - expression: >-
        variables.new[?"gpuplug.dev/{{ $who }}"].orValue(variables.caller) == variables.caller ||
        {{ toJson $stamps }}.all(key, variables.new[?("gpuplug.dev/" + key)] == variables.old[?("gpuplug.dev/" + key)])
      reason: Forbidden
      messageExpression: >-
        "the annotation gpuplug.dev/{{ $who }} must be the caller; set it to " + variables.caller + ", or remove it"
    {{- end }}
---
{{ include "gpuplug.policyHead" (list $account "others-holds" "validationActions: [Warn, Audit]") }}
  # Whoever changes or ends another's hold is told so. gpuplug's commands say it themselves, and sign with an annotation.
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - { {{- $rule }}, operations: [UPDATE, DELETE]}
  matchConditions:
    - name: another
      expression: >-
        request.userInfo.username != {{ include "gpuplug.userName" $account }} &&
        request.userInfo.username != oldObject.spec.?requestedBy.orValue(request.userInfo.username)
  variables:
    - {name: old, expression: "oldObject.metadata.?annotations.orValue({})"}
  validations:
    - expression: >-
        object == null ? variables.old[?"gpuplug.dev/released-by"].orValue("") == request.userInfo.username :
        object.spec == oldObject.spec ||
        object.metadata.?annotations[?"gpuplug.dev/changed-generation"] != variables.old[?"gpuplug.dev/changed-generation"]
      messageExpression: >-
        "you are " + (object == null ? "ending" : "changing") + " a hold of " + oldObject.spec.requestedBy
---
{{- $forEachHold := "validationActions: [Deny]\nparamRef: {selector: {}, parameterNotFoundAction: Allow}" }}
{{ include "gpuplug.policyHead" (list $account "holds-remain" $forEachHold) }}
  # `kubectl delete -f` would end every hold with their CRD, and then wait for ever for the agents that it has removed.
  failurePolicy: Ignore
  paramKind: {apiVersion: gpuplug.dev/v1alpha1, kind: GPUHold}
  matchConstraints:
    resourceRules:
      - apiGroups: [apiextensions.k8s.io]
        apiVersions: ["*"]
        resources: [customresourcedefinitions]
        resourceNames: [gpuholds.gpuplug.dev]
        operations: [DELETE]
  validations:
    - expression: params == null
      reason: Forbidden
      messageExpression: >-
        "the GPUHold " + params.metadata.name + " still exists, so its CRD stays; release every hold while gpuplug runs"
{{- end }}
