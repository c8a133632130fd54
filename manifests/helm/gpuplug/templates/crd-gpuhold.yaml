{{- if include "gpuplug.installsCrd" (list . "gpuholds") }}
{{- /* As parsing/times.py reads a duration: in any case, and with spaces. */}}
{{- $duration := "self.lowerAscii().replace(' ', '')" }}
{{- $seconds := list }}
{{- range $unit, $size := dict "d" 86400 "h" 3600 "m" 60 "s" 1 }}
{{- $seconds = append $seconds (printf "int('0' + %s.find('[0-9]+%s').find('[0-9]+')) * %d" $duration $unit $size) }}
{{- end -}}
{{ include "gpuplug.crd" "GPUHold" }}
      subresources: {status: {}}
      {{- include "gpuplug.selectableByNode" . | nindent 6 }}
      additionalPrinterColumns:
        - {name: Node, type: string, jsonPath: .spec.nodeName}
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: Accepted, type: string, jsonPath: '.status.conditions[?(@.type=="Accepted")].status'}
        - {name: Requested By, type: string, jsonPath: .spec.requestedBy}
        - {name: Expires, type: string, jsonPath: .status.expiresAt} # as a date, a time to come would show as <invalid>
        - {name: Reason, type: string, jsonPath: .spec.reason}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Action, type: string, priority: 1, jsonPath: .spec.action}
        - {name: Devices, type: string, priority: 1, jsonPath: .status.devices}
        - {name: Message, type: string, priority: 1, jsonPath: '.status.conditions[?(@.type=="Bound")].message'}
      schema:
        openAPIV3Schema:
          description: >-
            Takes GPUs of one node away from Kubernetes. Its name is the hold's id.
            Deleting it releases them, once its workload has left.
          type: object
          required: [spec]
          x-kubernetes-validations:
            - rule: size(self.metadata.name) <= 63
              message: the name is the hold's id, which has at most 63 characters; shorten it
            - rule: "!self.metadata.name.matches('^(tegra|all)(-(gi|slot)[0-9].*)?$')"
              message: the name is also a device's CDI name; choose another
          properties:
            metadata:
              type: object
              properties:
                name: {type: string, maxLength: 253}
            spec:
              description: What is wanted.
              type: object
              required: [nodeName]
              x-kubernetes-validations:
                - rule: has(self.devices) != has(self.count)
                  message: set exactly one of devices, to name GPUs, and count, to have idle ones picked
                - rule: "!has(self.action) || has(self.devices) && self.devices.all(id, !id.contains('/'))"
                  message: an action is for whole GPUs; name them in devices, without count, MIG instances or slots
                - rule: "!has(self.action) || !(has(self.cordon) && self.cordon || has(self.expiresAfter) || has(self.limits))"
                  message: a hold with an action ends by itself, and runs no workload; remove cordon, expiresAfter and limits
                {{- range list "nodeName" "devices" "count" "requestedBy" "action" }}
                - rule: "has(self.{{ . }}) ? has(oldSelf.{{ . }}) && self.{{ . }} == oldSelf.{{ . }} : !has(oldSelf.{{ . }})"
                  message: {{ . }} is immutable; delete this GPUHold, and create another
                {{- end }}
              properties:
                nodeName:
                  description: The node that has the GPUs. Immutable.
                  {{- include "gpuplug.nodeNameSchema" . | nindent 18 }}
                devices:
                  description: Whole GPUs, MIG instances or slots, by the IDs that the GPUNode lists. Immutable.
                  type: array
                  minItems: 1
                  maxItems: 256
                  items:
                    type: string
                    maxLength: 100
                    x-kubernetes-validations:
                      - rule: >-
                          self.matches('(?i)^(GPU-[0-9a-z]([0-9a-z-]{0,56}[0-9a-z])?|tegra|all)(/gi(0|[1-9][0-9]{0,8})(/ci(0|[1-9][0-9]{0,8}))?|/slot(0|[1-9][0-9]{0,8}))?$')
                        message: >-
                          must be an ID such as GPU-5f1c..., GPU-5f1c.../gi1/ci0, GPU-5f1c.../slot2 or tegra, and not an index;
                          `kubectl get gpunode NODE -o yaml` lists them
                count:
                  description: In place of devices, this many idle, healthy, whole GPUs. It evicts nothing. Immutable.
                  type: integer
                  minimum: 1
                  maximum: 256
                action:
                  description: >-
                    What the agent does to the GPUs once they are free. It then gives them back, and the phase becomes
                    Succeeded or Failed. Immutable.
                  type: string
                  enum: [Reset]
                ifBusy:
                  description: What to do about pods that have the GPUs.
                  type: string
                  enum: [evict, wait, refuse]
                  default: evict
                queue:
                  description: Wait in order behind other holds, where the hold would otherwise be refused.
                  type: boolean
                cordon:
                  description: Only keep others off the GPUs. It goes ahead of the queue, and may wait for ever.
                  type: boolean
                expiresAfter:
                  description: How long after the bind the hold is released, such as 2h or 1h30m. Nothing is killed.
                  type: string
                  maxLength: 64
                  x-kubernetes-validations:
                    - rule: >-
                        {{ $duration }}.matches('^([0-9]{1,8}d)?([0-9]{1,8}h)?([0-9]{1,8}m)?([0-9]{1,8}s)?$') &&
                        [{{ join " +\n" $seconds | indent 24 | trim }}].all(seconds, 0 < seconds && seconds <= 3650 * 86400)
                      message: must be whole numbers with d, h, m or s, as in 2h or 1h30m, from 1s to 3650d
                reason:
                  description: Why. Whoever sees the hold, or is evicted for it, reads this.
                  type: string
                  x-kubernetes-validations:
                    - rule: size(self) <= 512
                      message: has more than 512 characters; shorten it
                requestedBy:
                  description: Who asks. Admission checks that it is the caller, as `kubectl auth whoami` names them. Immutable.
                  type: string
                  maxLength: 255
                reservation:
                  description: Passed on to the workload as GPUPLUG_RESERVATION_ID.
                  type: string
                  maxLength: 32768
                limits:
                  description: The CPU and memory of the hold's systemd slice.
                  type: object
                  properties:
                    cpus: {x-kubernetes-int-or-string: true, description: "CPUs, as in 0-3,8."}
                    cpuMillis: {x-kubernetes-int-or-string: true, description: "CPU time, where 1000 is one CPU."}
                    memory: {x-kubernetes-int-or-string: true, description: "Memory, as in 64Gi."}
                    mems: {x-kubernetes-int-or-string: true, description: "NUMA nodes, as in 0-1."}
                    hugepages:
                      description: The count of pages by their size.
                      type: object
                      additionalProperties: {x-kubernetes-int-or-string: true}
            status:
              description: The answer of the node's agent. It is absent until an agent has seen the hold.
              type: object
              properties:
                phase:
                  description: Where the hold stands. Only one with an action ends as Succeeded or Failed.
                  type: string
                  enum: [Waiting, Bound, Refused, Releasing, Succeeded, Failed]
                observedGeneration: {type: integer, description: The generation that this answers.}
                devices: {type: array, items: {type: string}, description: The devices that it has or waits for.}
                boundAt: {type: string, description: When it was bound.}
                expiresAt: {type: string, description: When it will be released.}
                queuePosition: {type: integer, description: "Its place in the queue, from 1."}
                waitingFor:
                  description: What keeps it from being bound, or released.
                  {{- include "gpuplug.blockersSchema" . | nindent 18 }}
                envFile: {type: string, description: The file on the node that has the workload's variables.}
                conditions:
                  description: Accepted and Bound; Expiring for a bound hold that has an end; Complete once an action has ended.
                  {{- include "gpuplug.conditionsSchema" . | nindent 18 }}
{{- end }}
