# gpuplug: the device plugin, and the agent that takes GPUs for holds on the host.
# Rendered from the Helm chart by `make manifests`. No image is published: see docs/guides/install.md.
---
# For the agent. The plugin never calls the API server.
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
  name: "gpuplug"
  labels:
    app.kubernetes.io/instance: gpuplug
    app.kubernetes.io/name: gpuplug
rules:
  # To tell whether a pod that was given a GPU still runs.
  - {apiGroups: [""], resources: [pods], verbs: ["list", "watch"]}
  # To move pods off a GPU that a hold asks for. Disruption budgets apply.
  - {apiGroups: [""], resources: [pods/eviction], verbs: ["create"]}
  # To see that the node no longer offers a withdrawn GPU.
  - {apiGroups: [""], resources: [nodes], verbs: [get]}
  # To follow its own node's labels.
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
  # To label its own node with what GPUs it has. An admission policy confines it.
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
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
      volumes:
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
