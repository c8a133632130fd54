# gpuplug's device plugin alone: no holds, no hostPID and no RBAC.
# Rendered from the Helm chart by `make manifests`. No image is published: see docs/guides/install.md.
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
        kubectl.kubernetes.io/default-container: plugin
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
