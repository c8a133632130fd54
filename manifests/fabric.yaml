# gpuplug with DRA and the fabric controller. It takes the place of gpuplug.yaml.
# Rendered from the Helm chart by `make manifests`. No image is published: see docs/guides/install.md.
---
# The controller may write every ConfigMap of its namespace, so it has one of its own.
apiVersion: v1
kind: Namespace
metadata:
  name: "gpuplug-fabric"
  labels:
    pod-security.kubernetes.io/enforce: restricted
  annotations:
    helm.sh/resource-policy: keep # it holds the records of what is attached
---
# For the fabric controller.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "gpuplug-fabric"
  labels:
    app.kubernetes.io/name: gpuplug-fabric
    app.kubernetes.io/instance: "gpuplug"
  namespace: "gpuplug-fabric"
---
# For the agent and the DRA driver. The plugin never calls the API server.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: "gpuplug"
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
  namespace: "kube-system"
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpuholds.gpuplug.dev
  labels: {app.kubernetes.io/part-of: gpuplug}
  annotations: {helm.sh/resource-policy: keep}
spec:
  group: gpuplug.dev
  scope: Cluster
  names: {kind: GPUHold, singular: gpuhold, plural: gpuholds, categories: [gpuplug]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      selectableFields: [{jsonPath: .spec.nodeName}]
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
                - rule: "has(self.nodeName) ? has(oldSelf.nodeName) && self.nodeName == oldSelf.nodeName : !has(oldSelf.nodeName)"
                  message: nodeName is immutable; delete this GPUHold, and create another
                - rule: "has(self.devices) ? has(oldSelf.devices) && self.devices == oldSelf.devices : !has(oldSelf.devices)"
                  message: devices is immutable; delete this GPUHold, and create another
                - rule: "has(self.count) ? has(oldSelf.count) && self.count == oldSelf.count : !has(oldSelf.count)"
                  message: count is immutable; delete this GPUHold, and create another
                - rule: "has(self.requestedBy) ? has(oldSelf.requestedBy) && self.requestedBy == oldSelf.requestedBy : !has(oldSelf.requestedBy)"
                  message: requestedBy is immutable; delete this GPUHold, and create another
                - rule: "has(self.action) ? has(oldSelf.action) && self.action == oldSelf.action : !has(oldSelf.action)"
                  message: action is immutable; delete this GPUHold, and create another
              properties:
                nodeName:
                  description: The node that has the GPUs. Immutable.
                  type: string
                  maxLength: 253
                  x-kubernetes-validations:
                    - rule: self.matches('^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$')
                      message: must name a Node, as `kubectl get nodes` lists them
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
                        self.lowerAscii().replace(' ', '').matches('^([0-9]{1,8}d)?([0-9]{1,8}h)?([0-9]{1,8}m)?([0-9]{1,8}s)?$') &&
                        [int('0' + self.lowerAscii().replace(' ', '').find('[0-9]+d').find('[0-9]+')) * 86400 +
                        int('0' + self.lowerAscii().replace(' ', '').find('[0-9]+h').find('[0-9]+')) * 3600 +
                        int('0' + self.lowerAscii().replace(' ', '').find('[0-9]+m').find('[0-9]+')) * 60 +
                        int('0' + self.lowerAscii().replace(' ', '').find('[0-9]+s').find('[0-9]+')) * 1].all(seconds, 0 < seconds && seconds <= 3650 * 86400)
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
                  type: array
                  items:
                    type: object
                    properties:
                      reason: {type: string, description: "The kind of blocker, such as PodsHoldDevices or Queued."}
                      message: {type: string, description: What exactly is in the way.}
                      until: {type: number, description: "The end of a grace period, in Unix time."}
                      pids: {type: array, items: {type: integer}, description: The processes that must end.}
                envFile: {type: string, description: The file on the node that has the workload's variables.}
                conditions:
                  description: Accepted and Bound; Expiring for a bound hold that has an end; Complete once an action has ended.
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
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpunodes.gpuplug.dev
  labels: {app.kubernetes.io/part-of: gpuplug}
  annotations: {helm.sh/resource-policy: keep}
spec:
  group: gpuplug.dev
  scope: Cluster
  names: {kind: GPUNode, singular: gpunode, plural: gpunodes, categories: [gpuplug]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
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
                counts:
                  description: Numbers of GPUs.
                  type: object
                  properties:
                    gpus: {type: integer, description: All that are listed.}
                    healthy: {type: integer, description: Those that are known to have no fault.}
                    free: {type: integer, description: Those that are known to be idle.}
                    held: {type: integer, description: Those that are held or cordoned.}
                driverVersion: {type: string, description: The version of NVIDIA's driver.}
                capabilities: {type: array, items: {type: string}, description: What this agent can do.}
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
                      holds: {type: array, items: {type: string}, description: The holds that are bound to it.}
                      pods:
                        description: The pods that have it.
                        type: array
                        items:
                          type: object
                          properties:
                            name: {type: string, description: NAMESPACE/NAME.}
                            atoms: {type: array, items: {type: string}, description: The devices that the pod has.}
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
                      resetsWith: {type: array, items: {type: string}, description: The NVLink peers without which it cannot be reset.}
                      lateProcesses:
                        description: The processes of holds that have left it.
                        type: array
                        items:
                          type: object
                          properties:
                            reason: {type: string, description: "The kind of blocker, such as PodsHoldDevices or Queued."}
                            message: {type: string, description: What exactly is in the way.}
                            until: {type: number, description: "The end of a grace period, in Unix time."}
                            pids: {type: array, items: {type: integer}, description: The processes that must end.}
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
                      devices: {type: array, items: {type: string}, description: The devices that it has or asks for.}
                      state: {type: string, enum: [waiting, bound, refused], description: Where it stands.}
                      reason: {type: string, description: "Why it was refused, for programs."}
                      message: {type: string, description: "Why it was refused, for people."}
                      waitingFor:
                        description: What keeps it from being bound.
                        type: array
                        items:
                          type: object
                          properties:
                            reason: {type: string, description: "The kind of blocker, such as PodsHoldDevices or Queued."}
                            message: {type: string, description: What exactly is in the way.}
                            until: {type: number, description: "The end of a grace period, in Unix time."}
                            pids: {type: array, items: {type: integer}, description: The processes that must end.}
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
                      devices: {type: array, items: {type: string}, description: The devices.}
                      from: {type: string, description: The owner that they leave.}
                      to: {type: string, description: The owner that gets them.}
                      since: {type: string, description: When the move began.}
                      waitingFor:
                        description: What is in its way.
                        type: array
                        items:
                          type: object
                          properties:
                            reason: {type: string, description: "The kind of blocker, such as PodsHoldDevices or Queued."}
                            message: {type: string, description: What exactly is in the way.}
                            until: {type: number, description: "The end of a grace period, in Unix time."}
                            pids: {type: array, items: {type: integer}, description: The processes that must end.}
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
                lateHolds: {type: array, items: {type: string}, description: "The holds that have left, but of which a process runs."}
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
                      atoms: {type: array, items: {type: string}, description: The devices that it is about.}
                blindSpots: {type: array, items: {type: string}, description: What the agent cannot see from where it runs.}
                stale: {type: boolean, description: "The agent's last pass failed, so the lists are older."}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: gpureports.gpuplug.dev
  labels: {app.kubernetes.io/part-of: gpuplug}
  annotations: {helm.sh/resource-policy: keep}
spec:
  group: gpuplug.dev
  scope: Cluster
  names: {kind: GPUReport, singular: gpureport, plural: gpureports}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      selectableFields: [{jsonPath: .spec.nodeName}]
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
                  type: string
                  maxLength: 253
                  x-kubernetes-validations:
                    - rule: self.matches('^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$')
                      message: must name a Node, as `kubectl get nodes` lists them
                type: {type: string, enum: [Doctor, SupportBundle, Status], description: What is asked for.}
            status:
              description: The answer.
              type: object
              properties:
                phase: {type: string, enum: [Running, Succeeded, Failed], description: How far the agent is.}
                message: {type: string, description: Why it failed.}
                data: {type: string, format: byte, description: "The output of `doctor -o json` or `status -o json`, or the archive."}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "gpuplug-fabric"
  labels:
    app.kubernetes.io/name: gpuplug-fabric
    app.kubernetes.io/instance: "gpuplug"
rules:
  # To publish the fabric's pools.
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
  # To see which claim needs which GPU on which node.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list, watch]}
  # To tell a claim that its GPU is ready.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims/status], verbs: [patch]}
  # Kubernetes 1.36 also asks for this, which confines that to one driver's devices.
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims/driver]
    resourceNames: [gpu.nvidia.com]
    verbs: ["arbitrary-node:patch"]
  # To talk with each node's agent, in annotations.
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
---
# For people who use `kubectl gpuplug`. It is bound to nobody.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuplug-viewer
  labels: {app.kubernetes.io/part-of: gpuplug}
  annotations: {helm.sh/resource-policy: keep}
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
---
# For people who use `kubectl gpuplug`. It is bound to nobody.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: gpuplug-operator
  labels: {app.kubernetes.io/part-of: gpuplug}
  annotations: {helm.sh/resource-policy: keep}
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
  # To hold, cordon, drain, reset and release any GPU. A hold can evict any pod that has one.
  - {apiGroups: [gpuplug.dev], resources: [gpuholds], verbs: [create, update, patch, delete]}
  # To ask for the doctor's result or a support bundle, which has the logs of gpuplug.
  - {apiGroups: [gpuplug.dev], resources: [gpureports], verbs: [get, list, watch, create, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: "gpuplug"
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
rules:
  # To tell whether a pod that was given a GPU still runs.
  - {apiGroups: [""], resources: [pods], verbs: ["list", "watch"]}
  # To move pods off a GPU that a hold asks for. Disruption budgets apply.
  - {apiGroups: [""], resources: [pods/eviction], verbs: ["create"]}
  # To tell those pods why. An admission policy confines it.
  - {apiGroups: [""], resources: [events], verbs: [create]}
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
  # To label its own node with what GPUs it has. An admission policy confines it.
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  # To hear and answer the fabric controller, in annotations of its own node. An admission policy confines it.
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  # To publish the node's devices, and again when the kubelet removes them. An admission policy confines it.
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [get, list, watch, create, update, delete]}
  # To lay shares out on 1.34, and for `gpuplug doctor` to tell whether DRA serves nvidia.com/gpu.
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses], verbs: [list]}
  # To read which devices a claim was given, for Prepare and to see that no pod has a GPU that leaves DRA.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: "gpuplug-fabric"
  labels:
    app.kubernetes.io/name: gpuplug-fabric
    app.kubernetes.io/instance: "gpuplug"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "gpuplug-fabric"}
subjects:
  - {kind: ServiceAccount, name: "gpuplug-fabric", namespace: "gpuplug-fabric"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: "gpuplug"
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: "gpuplug"}
subjects:
  - {kind: ServiceAccount, name: "gpuplug", namespace: "kube-system"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: "gpuplug-fabric"
  labels:
    app.kubernetes.io/name: gpuplug-fabric
    app.kubernetes.io/instance: "gpuplug"
  namespace: "gpuplug-fabric"
rules:
  # The record of each GPU that is not free.
  - {apiGroups: [""], resources: [configmaps], verbs: [list, create, update, delete]}
  # To elect a leader. RBAC cannot narrow a create to one name.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [gpuplug-fabric], verbs: [get, update]}
---
# For people who use `kubectl gpuplug top`, beside gpuplug-viewer. It is bound to nobody.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: gpuplug-top
  labels: {app.kubernetes.io/part-of: gpuplug}
  annotations: {helm.sh/resource-policy: keep}
  namespace: "kube-system"
rules:
  # To read an agent's figures. RBAC cannot select pods by label, so this reaches every port of every pod in the namespace.
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: "gpuplug"
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
  namespace: default
rules:
  # To post the node's journal. The Events of a Node and of a GPUHold live in this namespace.
  - {apiGroups: [""], resources: [events], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: "gpuplug-fabric"
  labels:
    app.kubernetes.io/name: gpuplug-fabric
    app.kubernetes.io/instance: "gpuplug"
  namespace: "gpuplug-fabric"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "gpuplug-fabric"}
subjects:
  - {kind: ServiceAccount, name: "gpuplug-fabric", namespace: "gpuplug-fabric"}
---
# The agent's right to post a node's Events.
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: "gpuplug-fabric-events"
  namespace: default
  labels:
    app.kubernetes.io/name: gpuplug-fabric
    app.kubernetes.io/instance: "gpuplug"
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "gpuplug"}
subjects:
  - {kind: ServiceAccount, name: "gpuplug-fabric", namespace: "gpuplug-fabric"}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: "gpuplug"
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: "gpuplug"}
subjects:
  - {kind: ServiceAccount, name: "gpuplug", namespace: "kube-system"}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: "gpuplug"
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
  namespace: "kube-system"
spec:
  selector:
    matchLabels:
      app.kubernetes.io/instance: gpuplug
      app.kubernetes.io/name: gpuplug
  updateStrategy:
    type: RollingUpdate
    # The new pod starts beside the old one and stands by until that lets go, so the node is never without its GPUs.
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    metadata:
      labels:
        app.kubernetes.io/instance: gpuplug
        app.kubernetes.io/name: gpuplug
      annotations:
        kubectl.kubernetes.io/default-container: agent
    spec:
      # If this pod is evicted, the node has no GPUs.
      priorityClassName: "system-node-critical"
      tolerations:
        - key: CriticalAddonsOnly
          operator: Exists
        - effect: NoSchedule
          key: nvidia.com/gpu
          operator: Exists
      automountServiceAccountToken: false
      serviceAccountName: "gpuplug"
      # The agent must see every process of the node to know that a GPU is free.
      hostPID: true
      containers:
        - name: plugin
          command: [gpuplug, serve]
          image: "gpuplug:local"
          imagePullPolicy: "IfNotPresent"
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - {name: plugin-metrics, containerPort: 9410}
          startupProbe:
            httpGet: {path: /healthz, port: plugin-metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: plugin-metrics}
            periodSeconds: 20
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: plugin-metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: "DEVICE_LIST_STRATEGY"
              value: "envvar,cdi-cri"
            - name: "FAIL_ON_INIT_ERROR"
              value: "false"
            - name: "GPUPLUG_FABRIC"
              value: "true"
            - name: "GPUPLUG_HOST_ETC"
              value: "/host-etc"
            - name: "GPUPLUG_HOST_ROOT"
              value: "/host"
            - name: "GPUPLUG_METRICS_ADDRESS"
              value: ":9410"
            - name: "NVIDIA_VISIBLE_DEVICES"
              value: "void"
          # NVML opens /dev/nvidia*, which the device cgroup denies to other containers. With privilege, the plugin
          # needs nothing from NVIDIA's runtime (NVIDIA_VISIBLE_DEVICES=void), which fails when one GPU is lost.
          securityContext:
            privileged: true
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
          volumeMounts:
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: "HostToContainer"}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: state, mountPath: "/var/lib/gpuplug"}
            - {name: run, mountPath: "/run/gpuplug"}
            - {name: cdi, mountPath: "/var/run/cdi"}
            - {name: etc, mountPath: /host-etc, readOnly: true}
        - name: agent
          command: [gpuplug, agent]
          image: "gpuplug:local"
          imagePullPolicy: "IfNotPresent"
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - {name: agent-metrics, containerPort: 9411}
          startupProbe:
            httpGet: {path: /healthz, port: agent-metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: agent-metrics}
            periodSeconds: 20
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: agent-metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          # The plugin's settings are repeated, so that `gpuplug doctor` in this container judges by them.
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: "DEVICE_LIST_STRATEGY"
              value: "envvar,cdi-cri"
            - name: "FAIL_ON_INIT_ERROR"
              value: "false"
            - name: "GPUPLUG_FABRIC"
              value: "true"
            - name: "GPUPLUG_HOLD_STORE"
              value: "state"
            - name: "GPUPLUG_HOST_ETC"
              value: "/host-etc"
            - name: "GPUPLUG_HOST_ROOT"
              value: "/host"
            - name: "GPUPLUG_LABELS"
              value: "node"
            - name: "GPUPLUG_METRICS_ADDRESS"
              value: ":9411"
            - name: "GPUPLUG_STAND_BY"
              value: "true"
            - name: "GPUPLUG_UNASSIGNED"
              value: "dra"
            - name: "NVIDIA_VISIBLE_DEVICES"
              value: "void"
          # The agent opens /dev/nvidia* too, and reads the environment, root and open files of other users' processes.
          securityContext:
            privileged: true
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
          volumeMounts:
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: "HostToContainer"}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: state, mountPath: "/var/lib/gpuplug"}
            - {name: run, mountPath: "/run/gpuplug"}
            - {name: cdi, mountPath: "/var/run/cdi"}
            - {name: etc, mountPath: /host-etc}
            - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            - {name: api-access, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
        - name: dra
          command: [gpuplug, dra]
          image: "gpuplug:local"
          imagePullPolicy: "IfNotPresent"
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - {name: dra-metrics, containerPort: 9412}
          startupProbe:
            httpGet: {path: /healthz, port: dra-metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: dra-metrics}
            periodSeconds: 20
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: dra-metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          terminationMessagePath: /run/termination-log # the default would make a file in the host's /dev
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: "DEVICE_LIST_STRATEGY"
              value: "envvar,cdi-cri"
            - name: "FAIL_ON_INIT_ERROR"
              value: "false"
            - name: "GPUPLUG_FABRIC"
              value: "true"
            - name: "GPUPLUG_HOST_ETC"
              value: "/host-etc"
            - name: "GPUPLUG_HOST_ROOT"
              value: "/host"
            - name: "GPUPLUG_METRICS_ADDRESS"
              value: ":9412"
            - name: "GPUPLUG_STAND_BY"
              value: "true"
            - name: "KUBELET_PLUGINS_DIRECTORY_PATH"
              value: "/var/lib/kubelet/plugins"
            - name: "KUBELET_REGISTRAR_DIRECTORY_PATH"
              value: "/var/lib/kubelet/plugins_registry"
            - name: "NVIDIA_VISIBLE_DEVICES"
              value: "void"
          # It opens /dev/nvidia*. As claims ask, it makes MIG instances, sets compute modes and changes a GPU's driver.
          securityContext:
            privileged: true
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
          volumeMounts:
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: "HostToContainer"}
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            - {name: state, mountPath: "/var/lib/gpuplug"}
            - {name: run, mountPath: "/run/gpuplug"}
            - {name: cdi, mountPath: "/var/run/cdi"}
            - {name: etc, mountPath: /host-etc, readOnly: true}
            - {name: dra-socket, mountPath: "/var/lib/kubelet/plugins/gpu.nvidia.com"}
            - {name: plugins-registry, mountPath: "/var/lib/kubelet/plugins_registry"}
            - {name: sys, mountPath: /sys}
            - {name: dev, mountPath: /dev}
            - {name: mps, mountPath: "/run/nvidia/mps", mountPropagation: Bidirectional}
            - {name: mps-shm, mountPath: /dev/shm, mountPropagation: HostToContainer}
            - {name: api-access, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
      volumes:
        # The DRA driver's socket, which the kubelet dials by this path.
        - name: dra-socket
          hostPath: {path: "/var/lib/kubelet/plugins/gpu.nvidia.com", type: DirectoryOrCreate}
        # The folder in which the kubelet finds the driver.
        - name: plugins-registry
          hostPath: {path: "/var/lib/kubelet/plugins_registry", type: DirectoryOrCreate}
        # To bind a GPU to vfio-pci, and back.
        - name: sys
          hostPath: {path: "/sys", type: Directory}
        # The nodes of MIG instances and VFIO groups, which appear after the container has started.
        - name: dev
          hostPath: {path: "/dev", type: Directory}
        # The MPS daemons' pipes, and the memory that they share with their clients.
        - name: mps
          hostPath: {path: "/run/nvidia/mps", type: DirectoryOrCreate}
        - name: mps-shm
          hostPath: {path: "/run/nvidia/mps/shm", type: DirectoryOrCreate}
        # The driver's files, the device nodes and the container runtime's config. nvidia-modprobe runs in it.
        - name: host
          hostPath: {path: "/", type: Directory}
        # The kubelet's socket and checkpoint, and the plugin's sockets.
        - name: device-plugins
          hostPath: {path: "/var/lib/kubelet/device-plugins", type: DirectoryOrCreate}
        # The plugin's CDI specs, which the container runtime reads, and those of holds where /etc is read-only.
        - name: cdi
          hostPath: {path: "/var/run/cdi", type: DirectoryOrCreate}
        # /etc/cdi and /etc/gpuplug. They cannot be volumes themselves, since a read-only /etc may lack them.
        - name: etc
          hostPath: {path: "/etc", type: Directory}
        # Who owns each GPU, and the holds that were made in the pod. It outlives the pod and a reboot.
        - name: state
          hostPath: {path: "/var/lib/gpuplug", type: DirectoryOrCreate}
        # The status and the holds' env files, for commands on the host.
        - name: run
          hostPath: {path: "/run/gpuplug", type: DirectoryOrCreate}
        # The kubelet's account of which pod has which GPU. The folder, since the socket is made again at each start.
        - name: pod-resources
          hostPath: {path: "/var/lib/kubelet/pod-resources", type: DirectoryOrCreate}
        - name: api-access
          projected:
            sources:
              - serviceAccountToken: {path: token, expirationSeconds: 3600}
              - configMap:
                  name: kube-root-ca.crt
                  items: [{key: ca.crt, path: ca.crt}]
              - downwardAPI:
                  items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: "gpuplug-fabric"
  labels:
    app.kubernetes.io/name: gpuplug-fabric
    app.kubernetes.io/instance: "gpuplug"
  namespace: "gpuplug-fabric"
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: gpuplug-fabric
      app.kubernetes.io/instance: "gpuplug"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: gpuplug-fabric
        app.kubernetes.io/instance: "gpuplug"
    spec:
      serviceAccountName: "gpuplug-fabric"
      priorityClassName: "system-cluster-critical"
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    app.kubernetes.io/name: gpuplug-fabric
                    app.kubernetes.io/instance: "gpuplug"
      securityContext:
        runAsNonRoot: true
        runAsUser: 65534
        runAsGroup: 65534
        fsGroup: 65534
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: fabric
          command: [gpuplug, fabric]
          image: "gpuplug:local"
          imagePullPolicy: "IfNotPresent"
          terminationMessagePolicy: FallbackToLogsOnError
          ports:
            - {name: fabric-metrics, containerPort: 9413}
          startupProbe:
            httpGet: {path: /healthz, port: fabric-metrics}
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: fabric-metrics}
            periodSeconds: 20
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: fabric-metrics}
            periodSeconds: 5
            timeoutSeconds: 5
          env:
            - name: "GPUPLUG_FABRIC_NAMESPACE"
              value: "gpuplug-fabric"
            - name: "GPUPLUG_METRICS_ADDRESS"
              value: ":9413"
            - name: "NVIDIA_VISIBLE_DEVICES"
              value: "void"
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
          volumeMounts:
            - {name: fabric-file, mountPath: /etc/gpuplug, readOnly: true}
            - {name: credentials, mountPath: /etc/gpuplug-credentials, readOnly: true}
      volumes:
        - name: fabric-file
          configMap: {name: "gpuplug-fabric"}
        - name: credentials
          secret: {secretName: "gpuplug-fabric", defaultMode: 288} # 0440
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: gpu.nvidia.com
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
  annotations:
    # Without the gate DRAExtendedResource the cluster drops extendedResourceName. By this, `gpuplug doctor` notices.
    gpuplug.dev/extended-resource-name: "nvidia.com/gpu"
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'gpu'
  extendedResourceName: "nvidia.com/gpu"
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: mig.nvidia.com
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'mig'
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: vfio.gpu.nvidia.com
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'vfio'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "gpuplug-fabric-nodes"
  labels:
    app.kubernetes.io/name: gpuplug-fabric
    app.kubernetes.io/instance: "gpuplug"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], resources: [nodes], operations: ["*"]}
  matchConditions:
    - name: account
      expression: request.userInfo.username == "system:serviceaccount:gpuplug-fabric:gpuplug-fabric"
  # The fabric controller may change only its own annotation of a Node. So it cannot answer in the agent's place.
  variables:
    - {name: oldLabels, expression: "oldObject.metadata.?labels.orValue({})"}
    - {name: newLabels, expression: "object.metadata.?labels.orValue({})"}
    - name: labels
      expression: >-
        variables.newLabels.filter(key, variables.newLabels[?key] != variables.oldLabels[?key]) +
        variables.oldLabels.filter(key, !(key in variables.newLabels))
    - {name: oldAnnotations, expression: "oldObject.metadata.?annotations.orValue({})"}
    - {name: newAnnotations, expression: "object.metadata.?annotations.orValue({})"}
    - name: annotations
      expression: >-
        variables.newAnnotations.filter(key, variables.newAnnotations[?key] != variables.oldAnnotations[?key]) +
        variables.oldAnnotations.filter(key, !(key in variables.newAnnotations))
  validations:
    - expression: size(variables.labels) == 0 && variables.annotations.all(key, key == "gpuplug.dev/fabric")
      reason: Forbidden
      message: the fabric controller may change no label, and only the annotation gpuplug.dev/fabric
    - expression: >-
        object.?spec == oldObject.?spec &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.metadata.?generateName == oldObject.metadata.?generateName
      reason: Forbidden
      message: gpuplug may not change a Node's spec, finalizers, owner references or generateName
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "gpuplug-fabric-events"
  labels:
    app.kubernetes.io/name: gpuplug-fabric
    app.kubernetes.io/instance: "gpuplug"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], resources: [events], operations: ["*"]}
  matchConditions:
    - name: account
      expression: request.userInfo.username == "system:serviceaccount:gpuplug-fabric:gpuplug-fabric"
  # The fabric controller may post Events only about Nodes.
  validations:
    - expression: object.involvedObject.?kind.orValue("") == "Node"
      reason: Forbidden
      message: the fabric controller may post Events only about Nodes
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "gpuplug-fabric-resourceslices"
  labels:
    app.kubernetes.io/name: gpuplug-fabric
    app.kubernetes.io/instance: "gpuplug"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: ["resource.k8s.io"], apiVersions: ["*"], resources: [resourceslices], operations: ["*"]}
  matchConditions:
    - name: account
      expression: request.userInfo.username == "system:serviceaccount:gpuplug-fabric:gpuplug-fabric"
  # The fabric controller may write only the ResourceSlices of its pools. A dry run probes the cluster's features.
  variables:
    - name: slices
      expression: "[oldObject, object].filter(slice, slice != null)"
  validations:
    - expression: >-
        request.?dryRun.orValue(false) || variables.slices.all(slice,
          slice.spec.driver == "gpu.nvidia.com" && slice.spec.?nodeName.orValue("") == "" &&
          slice.spec.pool.name.startsWith("fabric.") && slice.metadata.name.startsWith("fabric."))
      reason: Forbidden
      message: the fabric controller may write only the slices of its own pools, fabric.* of gpu.nvidia.com
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "gpuplug-fabric-resourceclaims-status"
  labels:
    app.kubernetes.io/name: gpuplug-fabric
    app.kubernetes.io/instance: "gpuplug"
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: ["resource.k8s.io"], apiVersions: ["*"], resources: [resourceclaims/status], operations: ["*"]}
  matchConditions:
    - name: account
      expression: request.userInfo.username == "system:serviceaccount:gpuplug-fabric:gpuplug-fabric"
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
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "gpuplug-nodes-status"
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], resources: [nodes/status], operations: ["*"]}
  matchConditions:
    - name: account
      expression: request.userInfo.username == "system:serviceaccount:kube-system:gpuplug"
  # In its own Node's status, a node's token may change one condition. Such a write could also change the metadata.
  variables:
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("")
    - {name: oldLabels, expression: "oldObject.metadata.?labels.orValue({})"}
    - {name: newLabels, expression: "object.metadata.?labels.orValue({})"}
    - name: labels
      expression: >-
        variables.newLabels.filter(key, variables.newLabels[?key] != variables.oldLabels[?key]) +
        variables.oldLabels.filter(key, !(key in variables.newLabels))
    - {name: oldAnnotations, expression: "oldObject.metadata.?annotations.orValue({})"}
    - {name: newAnnotations, expression: "object.metadata.?annotations.orValue({})"}
    - name: annotations
      expression: >-
        variables.newAnnotations.filter(key, variables.newAnnotations[?key] != variables.oldAnnotations[?key]) +
        variables.oldAnnotations.filter(key, !(key in variables.newAnnotations))
    - name: statuses
      expression: "[oldObject, object].map(node, dyn(node.status))"
    - name: foreignConditions
      expression: variables.statuses.map(status, status.?conditions.orValue([]).filter(one, one.type != "GpuUnhealthy"))
  validations:
    - expression: variables.node != ""
      reason: Forbidden
      message: the token names no node; use a pod's token, or one from `kubectl create token --bound-object-kind Node`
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
    - expression: >-
        object.?spec == oldObject.?spec &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.metadata.?generateName == oldObject.metadata.?generateName
      reason: Forbidden
      message: gpuplug may not change a Node's spec, finalizers, owner references or generateName
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "gpuplug-gpunodes"
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: ["gpuplug.dev"], apiVersions: ["*"], resources: [gpunodes], operations: ["*"]}
  matchConditions:
    - name: account
      expression: request.userInfo.username == "system:serviceaccount:kube-system:gpuplug"
  # A node's token may write only the GPUNode of that name.
  variables:
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("")
  validations:
    - expression: variables.node != ""
      reason: Forbidden
      message: the token names no node; use a pod's token, or one from `kubectl create token --bound-object-kind Node`
    - expression: "[oldObject, object].all(one, one == null || one.metadata.name == variables.node)"
      reason: Forbidden
      messageExpression: '"the token of node " + variables.node + " may write no other GPUNode"'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "gpuplug-gpuholds"
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: ["gpuplug.dev"], apiVersions: ["*"], resources: [gpuholds, gpuholds/status, gpureports, gpureports/status], operations: ["*"]}
  matchConditions:
    - name: account
      expression: request.userInfo.username == "system:serviceaccount:kube-system:gpuplug"
  # A node's token may answer and delete what is asked of that node, and keep its finalizer there. It asks for nothing.
  variables:
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("")
  validations:
    - expression: variables.node != ""
      reason: Forbidden
      message: the token names no node; use a pod's token, or one from `kubectl create token --bound-object-kind Node`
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
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "gpuplug-hold-authors"
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
spec:
  # Nobody writes a GPUHold in another's name. The schema keeps requestedBy as it was created.
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [gpuplug.dev], apiVersions: ["*"], resources: [gpuholds], operations: [CREATE, UPDATE]}
  variables:
    - {name: caller, expression: request.userInfo.username}
    - {name: old, expression: "oldObject == null ? {} : oldObject.metadata.?annotations.orValue({})"}
    - {name: new, expression: "object.metadata.?annotations.orValue({})"}
  validations:
    - expression: oldObject != null || object.spec.?requestedBy.orValue(variables.caller) == variables.caller
      reason: Forbidden
      messageExpression: '"spec.requestedBy must be the caller; set it to " + variables.caller + ", or leave it out"'
    - expression: >-
        variables.new[?"gpuplug.dev/changed-by"].orValue(variables.caller) == variables.caller ||
        ["changed-by","changed-generation"].all(key, variables.new[?("gpuplug.dev/" + key)] == variables.old[?("gpuplug.dev/" + key)])
      reason: Forbidden
      messageExpression: >-
        "the annotation gpuplug.dev/changed-by must be the caller; set it to " + variables.caller + ", or remove it"
    - expression: >-
        variables.new[?"gpuplug.dev/released-by"].orValue(variables.caller) == variables.caller ||
        ["released-by"].all(key, variables.new[?("gpuplug.dev/" + key)] == variables.old[?("gpuplug.dev/" + key)])
      reason: Forbidden
      messageExpression: >-
        "the annotation gpuplug.dev/released-by must be the caller; set it to " + variables.caller + ", or remove it"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "gpuplug-others-holds"
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
spec:
  # Whoever changes or ends another's hold is told so. gpuplug's commands say it themselves, and sign with an annotation.
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - {apiGroups: [gpuplug.dev], apiVersions: ["*"], resources: [gpuholds], operations: [UPDATE, DELETE]}
  matchConditions:
    - name: another
      expression: >-
        request.userInfo.username != "system:serviceaccount:kube-system:gpuplug" &&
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
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "gpuplug-holds-remain"
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
spec:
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
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "gpuplug-nodes"
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], resources: [nodes], operations: ["*"]}
  matchConditions:
    - name: account
      expression: request.userInfo.username == "system:serviceaccount:kube-system:gpuplug"
  # A node's token may change only its own Node, and there only gpuplug's labels and the agent's annotations.
  variables:
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("")
    - {name: oldLabels, expression: "oldObject.metadata.?labels.orValue({})"}
    - {name: newLabels, expression: "object.metadata.?labels.orValue({})"}
    - name: labels
      expression: >-
        variables.newLabels.filter(key, variables.newLabels[?key] != variables.oldLabels[?key]) +
        variables.oldLabels.filter(key, !(key in variables.newLabels))
    - {name: oldAnnotations, expression: "oldObject.metadata.?annotations.orValue({})"}
    - {name: newAnnotations, expression: "object.metadata.?annotations.orValue({})"}
    - name: annotations
      expression: >-
        variables.newAnnotations.filter(key, variables.newAnnotations[?key] != variables.oldAnnotations[?key]) +
        variables.oldAnnotations.filter(key, !(key in variables.newAnnotations))
    - name: foreignLabels
      expression: |-
        variables.labels.filter(key, ![
          "^nvidia[.]com/(gpu|mig-.+)[.](product|count|replicas|sharing-strategy|memory|multiprocessors)$",
          "^nvidia[.]com/(gpu|mig-.+)[.](slices[.](gi|ci)|engines[.](copy|decoder|encoder|jpeg|ofa))$",
          "^nvidia[.]com/gpu[.](machine|mode|clique|family|compute[.](major|minor))$",
          "^nvidia[.]com/cuda[.](driver|runtime)(-version)?[.](major|minor|rev|revision|full)$",
          "^nvidia[.]com/(mig[.]capable|mig[.]strategy|mps[.]capable|vgpu[.]present|gfd[.]timestamp)$",
          "^nvidia[.]com/mig[.]config[.]state$",
        ].exists(own, key.matches(own)))
    - name: foreignAnnotations
      expression: >-
        variables.annotations.filter(key,
          !(key in ["gpuplug.dev/labels", "gpuplug.dev/fabric-echo", "gpuplug.dev/mig-state"]))
  validations:
    - expression: variables.node != ""
      reason: Forbidden
      message: the token names no node; use a pod's token, or one from `kubectl create token --bound-object-kind Node`
    - expression: object.metadata.name == variables.node
      reason: Forbidden
      messageExpression: '"the token of node " + variables.node + " may change no other Node"'
    - expression: size(variables.foreignLabels) == 0
      reason: Forbidden
      messageExpression: '"the label " + variables.foreignLabels[0] + " does not belong to gpuplug"'
    - expression: size(variables.foreignAnnotations) == 0
      reason: Forbidden
      messageExpression: '"the annotation " + variables.foreignAnnotations[0] + " does not belong to the agent"'
    - expression: >-
        object.?spec == oldObject.?spec &&
        object.metadata.?finalizers == oldObject.metadata.?finalizers &&
        object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences &&
        object.metadata.?generateName == oldObject.metadata.?generateName
      reason: Forbidden
      message: gpuplug may not change a Node's spec, finalizers, owner references or generateName
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "gpuplug-events"
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: ["*"], resources: [events], operations: ["*"]}
  matchConditions:
    - name: account
      expression: request.userInfo.username == "system:serviceaccount:kube-system:gpuplug"
  # A node's token may post Events about its own Node. Under that node's name, it may also tell of holds and evictions.
  variables:
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("")
    - name: kind
      expression: object.involvedObject.?kind.orValue("")
    - name: signed
      expression: object.?source.?component.orValue("") == "gpuplug" && object.?source.?host.orValue("") == variables.node
  validations:
    - expression: variables.node != ""
      reason: Forbidden
      message: the token names no node; use a pod's token, or one from `kubectl create token --bound-object-kind Node`
    - expression: >-
        variables.kind == "Pod" ? variables.signed && string(object.?reason.orValue("")) in ["EvictedForHold", "EvictedForGpuMove"] :
        request.namespace == "default" && (variables.kind == "GPUHold" ? variables.signed :
          variables.kind == "Node" && object.involvedObject.?name.orValue("") == variables.node)
      reason: Forbidden
      messageExpression: >-
        "the token of node " + variables.node + " may post Events only about that Node or, with that node as their source, " +
        "about a GPUHold or a pod's eviction"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: "gpuplug-resourceslices"
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: ["resource.k8s.io"], apiVersions: ["*"], resources: [resourceslices], operations: ["*"]}
  matchConditions:
    - name: account
      expression: request.userInfo.username == "system:serviceaccount:kube-system:gpuplug"
  # A node's token may write only that node's ResourceSlices of gpuplug's driver.
  variables:
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("")
    - name: slices
      expression: "[oldObject, object].filter(slice, slice != null)"
    # A delete may remove what another release or NVIDIA's driver has left, and a dry run probes the cluster's features.
    - name: stored
      expression: object != null && !request.?dryRun.orValue(false)
  validations:
    - expression: variables.node != ""
      reason: Forbidden
      message: the token names no node; use a pod's token, or one from `kubectl create token --bound-object-kind Node`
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
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "gpuplug-fabric-nodes"
  labels:
    app.kubernetes.io/name: gpuplug-fabric
    app.kubernetes.io/instance: "gpuplug"
spec:
  policyName: "gpuplug-fabric-nodes"
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "gpuplug-fabric-events"
  labels:
    app.kubernetes.io/name: gpuplug-fabric
    app.kubernetes.io/instance: "gpuplug"
spec:
  policyName: "gpuplug-fabric-events"
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "gpuplug-fabric-resourceslices"
  labels:
    app.kubernetes.io/name: gpuplug-fabric
    app.kubernetes.io/instance: "gpuplug"
spec:
  policyName: "gpuplug-fabric-resourceslices"
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "gpuplug-fabric-resourceclaims-status"
  labels:
    app.kubernetes.io/name: gpuplug-fabric
    app.kubernetes.io/instance: "gpuplug"
spec:
  policyName: "gpuplug-fabric-resourceclaims-status"
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "gpuplug-nodes-status"
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
spec:
  policyName: "gpuplug-nodes-status"
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "gpuplug-gpunodes"
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
spec:
  policyName: "gpuplug-gpunodes"
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "gpuplug-gpuholds"
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
spec:
  policyName: "gpuplug-gpuholds"
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "gpuplug-hold-authors"
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
spec:
  policyName: "gpuplug-hold-authors"
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "gpuplug-others-holds"
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
spec:
  policyName: "gpuplug-others-holds"
  validationActions: [Warn, Audit]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "gpuplug-holds-remain"
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
spec:
  policyName: "gpuplug-holds-remain"
  validationActions: [Deny]
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "gpuplug-nodes"
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
spec:
  policyName: "gpuplug-nodes"
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "gpuplug-events"
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
spec:
  policyName: "gpuplug-events"
  validationActions: [Deny]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: "gpuplug-resourceslices"
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
spec:
  policyName: "gpuplug-resourceslices"
  validationActions: [Deny]
