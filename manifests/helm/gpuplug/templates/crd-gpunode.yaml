{{- if include "gpuplug.installsCrd" (list . "gpunodes") }}
{{- $texts := "type: array, items: {type: string}" -}}
{{ include "gpuplug.crd" "GPUNode" }}
      # There is no status subresource: the object has no spec, and so is never seen without its status.
      additionalPrinterColumns:
        - {name: Ready, type: string, jsonPath: '.status.conditions[?(@.type=="Ready")].status'}
        - {name: GPUs, type: integer, jsonPath: .status.counts.gpus}
        - {name: Healthy, type: integer, jsonPath: .status.counts.healthy}
        - {name: Free, type: integer, jsonPath: .status.counts.free}
        - {name: Held, type: integer, jsonPath: .status.counts.held}
        - {name: Model, type: string, jsonPath: ".status.gpus[0].name"}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Driver, type: string, priority: 1, jsonPath: .status.driverVersion}
        - {name: Agent, type: string, priority: 1, jsonPath: .status.agent.version}
      schema:
        openAPIV3Schema:
          description: A node's GPUs and holds, as its agent last saw them. It is named after its Node, and goes with it.
          type: object
          properties:
            status:
              description: What `gpuplug status` shows on the node. What is unknown is absent.
              type: object
              properties:
                agent:
                  description: Who wrote this.
                  type: object
                  properties:
                    version: {type: string, description: The version of gpuplug.}
                    pod: {type: string, description: "Its pod, as NAMESPACE/NAME."}
                conditions:
                  description: Ready, which an agent that stops sets to False, and Healthy.
                  {{- include "gpuplug.conditionsSchema" . | nindent 18 }}
                counts:
                  description: Numbers of GPUs.
                  type: object
                  properties:
                    gpus: {type: integer, description: All that are listed.}
                    healthy: {type: integer, description: Those that are known to have no fault.}
                    free: {type: integer, description: Those that are known to be idle.}
                    held: {type: integer, description: Those that are held or cordoned.}
                driverVersion: {type: string, description: The version of NVIDIA's driver.}
                capabilities: { {{- $texts }}, description: What this agent can do.}
                evicts: {type: boolean, description: False if the agent may evict no pod.}
                gpus:
                  description: The node's GPUs.
                  type: array
                  items:
                    type: object
                    properties:
                      id: {type: string, description: The ID by which a GPUHold names it.}
                      index: {type: string, description: "Its index, as in nvidia-smi."}
                      name: {type: string, description: Its model.}
                      memory: {type: integer, description: "Its memory, in bytes."}
                      health: {type: string, enum: [Healthy, Unhealthy, Unknown], description: Whether it has a fault. Unknown while no plugin checks it.}
                      fault: {type: string, description: Why it is unhealthy.}
                      owners:
                        description: The owner of the GPU, or of each of its GPU instances.
                        type: object
                        additionalProperties: {type: string}
                      holds: { {{- $texts }}, description: The holds that are bound to it.}
                      pods:
                        description: The pods that have it.
                        type: array
                        items:
                          type: object
                          properties:
                            name: {type: string, description: NAMESPACE/NAME.}
                            atoms: { {{- $texts }}, description: The devices that the pod has.}
                            static: {type: boolean, description: "Whether it is a static pod, which cannot be evicted."}
                      computing: {type: boolean, description: Whether a process computes on it. Absent under a pod or a hold.}
                      instances:
                        description: Its MIG instances.
                        type: array
                        items:
                          type: object
                          properties:
                            atom: {type: string, description: The ID by which a GPUHold names it.}
                            uuid: {type: string, description: Its UUID.}
                            index: {type: string, description: Its index.}
                            profile: {type: string, description: "Its profile, such as 1g.5gb."}
                            fault: {type: string, description: Why it is unhealthy.}
                      oldShape: {type: string, description: Why the config does not apply to it yet.}
                      missing: {type: boolean, description: It is listed only because it was here before.}
                      excluded: {type: boolean, description: The settings keep it from pods.}
                      notOffered: {type: string, description: Why the kubelet is offered no device of it.}
                      resetsWith: { {{- $texts }}, description: The NVLink peers without which it cannot be reset.}
                      lateProcesses:
                        description: The processes of holds that have left it.
                        {{- include "gpuplug.blockersSchema" . | nindent 24 }}
                holds:
                  description: The assignments, from GPUHolds and from files.
                  type: array
                  items:
                    type: object
                    properties:
                      id: {type: string, description: Its name.}
                      binding: {type: string, description: "Who gets the devices: hold, kubernetes or dra."}
                      generation: {type: string, description: The generation of its source.}
                      source: {type: string, description: "A file on the node, gpuhold/NAME, or agent."}
                      devices: { {{- $texts }}, description: The devices that it has or asks for.}
                      state: {type: string, enum: [waiting, bound, refused], description: Where it stands.}
                      reason: {type: string, description: "Why it was refused, for programs."}
                      message: {type: string, description: "Why it was refused, for people."}
                      waitingFor:
                        description: What keeps it from being bound.
                        {{- include "gpuplug.blockersSchema" . | nindent 24 }}
                      envFile: {type: string, description: The file that has the workload's variables.}
                      cgroupParent: {type: string, description: The systemd slice of its limits.}
                      ifBusy: {type: string, description: What it does about pods.}
                      count: {type: integer, description: How many idle GPUs it asked for.}
                      queue: {type: boolean, description: Whether it waits behind other holds.}
                      cordon: {type: boolean, description: Whether it only keeps others off the GPUs.}
                      queuePosition: {type: integer, description: "Its place in the queue, from 1."}
                      requestedBy: {type: string, description: Who asked.}
                      requestReason: {type: string, description: Why they asked.}
                      requestedAt: {type: string, description: When they asked.}
                      boundAt: {type: string, description: When it was bound.}
                      expiresAfterSeconds: {type: integer, description: How long it lasts from the bind.}
                      expiresAt: {type: string, description: When it will be released.}
                      action: {type: string, description: "The maintenance that it is for: Reset, Repartition or Maintain."}
                releases:
                  description: The devices that are on their way from one owner to another.
                  type: array
                  items:
                    type: object
                    properties:
                      devices: { {{- $texts }}, description: The devices.}
                      from: {type: string, description: The owner that they leave.}
                      to: {type: string, description: The owner that gets them.}
                      since: {type: string, description: When the move began.}
                      waitingFor:
                        description: What is in its way.
                        {{- include "gpuplug.blockersSchema" . | nindent 24 }}
                      hold: {type: string, description: The hold that they leave.}
                endedHolds:
                  description: The holds that have ended, and that their source still asks for.
                  type: array
                  items:
                    type: object
                    properties:
                      id: {type: string, description: Its name.}
                      generation: {type: string, description: The generation of its source.}
                      source: {type: string, description: "A file on the node, or gpuhold/NAME."}
                      time: {type: string, description: When it ended.}
                      reason: {type: string, enum: [expired, released, succeeded, failed], description: How it ended.}
                lateHolds: { {{- $texts }}, description: "The holds that have left, but of which a process runs."}
                fabric:
                  description: The GPUs that came from a fabric.
                  type: array
                  items:
                    type: object
                    properties:
                      id: {type: string, description: The GPU's ID.}
                      pool: {type: string, description: Its pool.}
                      device: {type: string, description: Its name in that pool.}
                      state: {type: string, description: How far its attach or detach is.}
                      waitingFor: {type: string, description: What that waits for.}
                mig:
                  description: How far the node is with the MIG config that its label nvidia.com/mig.config names.
                  type: object
                  properties:
                    config: {type: string, description: The config's name.}
                    state: {type: string, description: "As in nvidia.com/mig.config.state: pending, success, failed or rebooting."}
                    message: {type: string, description: "What it waits for, or why it has failed."}
                problems:
                  description: What is wrong with the agent or its node.
                  type: array
                  items:
                    type: object
                    properties:
                      message: {type: string, description: "The problem, for people."}
                      kind: {type: string, description: "The problem, for programs."}
                      atoms: { {{- $texts }}, description: The devices that it is about.}
                blindSpots: { {{- $texts }}, description: What the agent cannot see from where it runs.}
                stale: {type: boolean, description: "The agent's last pass failed, so the lists are older."}
{{- end }}
