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
  # Never two pods on a node: older kubelets drop the GPUs when the first plugin exits, and one agent runs at a time.
  updateStrategy:
    rollingUpdate:
      maxSurge: 0
      maxUnavailable: 1
    type: RollingUpdate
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
            - {name: state, mountPath: /var/lib/gpuplug}
            - {name: run, mountPath: /run/gpuplug}
            - {name: cdi, mountPath: /var/run/cdi}
            - {name: cdi-static, mountPath: /etc/cdi, readOnly: true}
      volumes:
        # The driver's files, the device nodes and the container runtime's config. nvidia-modprobe runs in it.
        - name: host
          hostPath: {path: /, type: Directory}
        # The kubelet's socket and checkpoint, and the plugin's sockets.
        - name: device-plugins
          hostPath: {path: /var/lib/kubelet/device-plugins, type: DirectoryOrCreate}
        # The plugin's CDI specs, which the container runtime reads.
        - name: cdi
          hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}
        # The CDI specs of holds, and those of NVIDIA's toolkit.
        - name: cdi-static
          hostPath: {path: /etc/cdi, type: DirectoryOrCreate}
        # Who owns each GPU. It outlives the pod and a reboot.
        - name: state
          hostPath: {path: /var/lib/gpuplug, type: DirectoryOrCreate}
        # The status and the holds' env files, for commands on the host.
        - name: run
          hostPath: {path: /run/gpuplug, type: DirectoryOrCreate}
