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
  # To see that the node no longer offers a withdrawn GPU, and to make the node the owner of its slices.
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  # To follow its own node's labels.
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  # To label its own node with what GPUs it has. An admission policy confines it.
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  # To hear and answer the fabric controller, in annotations of its own node. An admission policy confines it.
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  # To publish the node's devices, and again when the kubelet removes them. An admission policy confines it.
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [get, list, watch, create, update, delete]}
  # To read which devices a claim was given: the kubelet passes only its name.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  # To see that no claim has a GPU that leaves DRA.
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [list]}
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
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: "gpuplug"
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
  namespace: default
rules:
  # To warn on the node of a stuck release or an unhealthy GPU. A node's events live in this namespace.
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
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == 'gpu'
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
        ].exists(own, key.matches(own)))
    - name: foreignAnnotations
      expression: variables.annotations.filter(key, !(key in ["gpuplug.dev/labels", "gpuplug.dev/fabric-echo"]))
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
  # A node's token may post Events only about its own Node.
  variables:
    - name: node
      expression: request.userInfo.?extra[?"authentication.kubernetes.io/node-name"][?0].orValue("")
  validations:
    - expression: variables.node != ""
      reason: Forbidden
      message: the token names no node; use a pod's token, or one from `kubectl create token --bound-object-kind Node`
    - expression: >-
        object.involvedObject.?kind.orValue("") == "Node" && object.involvedObject.?name.orValue("") == variables.node
      reason: Forbidden
      messageExpression: '"the token of node " + variables.node + " may post Events only about that Node"'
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
