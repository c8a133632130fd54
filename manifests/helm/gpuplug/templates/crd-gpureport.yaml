{{- if include "gpuplug.installsCrd" (list . "gpureports") -}}
{{ include "gpuplug.crd" "GPUReport" }}
      subresources: {status: {}}
      {{- include "gpuplug.selectableByNode" . | nindent 6 }}
      additionalPrinterColumns:
        - {name: Node, type: string, jsonPath: .spec.nodeName}
        - {name: Type, type: string, jsonPath: .spec.type}
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
      schema:
        openAPIV3Schema:
          description: A question to a node's agent. A command such as `doctor --node` creates, reads and deletes it.
          type: object
          required: [spec]
          properties:
            spec:
              description: The question. Immutable.
              type: object
              required: [nodeName, type]
              x-kubernetes-validations:
                - rule: self == oldSelf
                  message: the spec is immutable; create another GPUReport
              properties:
                nodeName:
                  description: The node whose agent answers.
                  {{- include "gpuplug.nodeNameSchema" . | nindent 18 }}
                type: {type: string, enum: [Doctor, SupportBundle, Status], description: What is asked for.}
            status:
              description: The answer.
              type: object
              properties:
                phase: {type: string, enum: [Running, Succeeded, Failed], description: How far the agent is.}
                message: {type: string, description: Why it failed.}
                data: {type: string, format: byte, description: "The output of `doctor -o json` or `status -o json`, or the archive."}
{{- end }}
