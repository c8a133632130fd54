# The values of NVIDIA's nvidia-device-plugin chart. docs/reference/chart-values.md lists what differs.

# Each of these becomes a variable, and so beats the config file. null leaves it to the file.
migStrategy: null
failOnInitError: null # false lets the pod wait on a node with no GPU
deviceListStrategy: null # a list, or comma-separated
deviceIDStrategy: null
deviceDiscoveryStrategy: null
gdrcopyEnabled: null
gdsEnabled: null
mofedEnabled: null
compatWithCPUManager: null # PASS_DEVICE_SPECS; also makes the plugin privileged
nvidiaDriverRoot: null # also mounted at /driver-root; null: it is looked for
nvidiaDevRoot: null
cdi:
  nvidiaHookPath: null
  featureFlags: null

config:
  name: "" # an existing ConfigMap, or
  map: {} # config files by key, from which the chart makes one
  default: "" # the key for nodes without the label nvidia.com/device-plugin.config
  fallbackStrategies: [named, single] # without a default: the key "default", the only key, or "empty" for no file

mps:
  root: /run/nvidia/mps
  enableHostPID: true # the agent needs hostPID whatever this says
  enableHostNetwork: false # as devicePlugin's, if the pod has the MPS container
  enabled: null # the MPS container. null: with config.name, or if config.map mentions mps
  port: 9414
  resources:
    requests:
      cpu: 10m
      memory: 64Mi
devicePlugin:
  enabled: true # false, with gfd.enabled: a pod that only labels its node
  enableHostNetwork: false # the ports below are then the node's, and an update stops the old pod first
gfd:
  enabled: false # the agent labels its node
  enableHostNetwork: false # as devicePlugin's, if gfd.enabled
  securityContext: # of the pod that only labels; the agent is always privileged
    privileged: true
  sleepInterval: null # no effect: labels follow each change
  noTimestamp: null
nfd: {} # no effect: Node Feature Discovery is neither bundled nor needed

image:
  repository: gpuplug # none is published: build it, then load or push it
  tag: local
  pullPolicy: IfNotPresent
imagePullSecrets: []
nameOverride: ""
fullnameOverride: ""
namespaceOverride: ""
selectorLabelsOverride: {}
allowDefaultNamespace: false

updateStrategy:
  type: RollingUpdate
  rollingUpdate: # with neither number, the new pod starts before the old one stops (maxSurge 1, maxUnavailable 0)
    maxSurge: null
    maxUnavailable: null
podAnnotations: {}
podSecurityContext: {}
# The plugin's. Empty: privileged. Without privilege, it reaches discrete GPUs only through NVIDIA's runtime.
securityContext: {}
resources: # the plugin's, or those of the pod that only labels. A memory limit should be 128Mi or more
  requests:
    cpu: 10m
    memory: 64Mi
nodeSelector: {}
affinity: {}
tolerations:
  - key: CriticalAddonsOnly
    operator: Exists
  - key: nvidia.com/gpu
    operator: Exists
    effect: NoSchedule
priorityClassName: system-node-critical
runtimeClassName: null # NVIDIA's, such as nvidia; the containers then take the driver from that runtime too

# gpuplug's own.

agent:
  enabled: true # false: no holds, no hostPID and no RBAC
  evict: true # false: no right to evict, and a hold waits for the pods on its GPU
  impersonateNode: false # list and evict pods as the node, which reaches no other node's; needs Kubernetes 1.36
  port: 9411
  resources:
    requests:
      cpu: 10m
      memory: 64Mi
migManager:
  enabled: false # the agent makes the layout that the label nvidia.com/mig.config names; never beside NVIDIA's MIG manager
  ifBusy: null # wait or evict: what a new layout does about the pods in its way. null: wait
  config: null # mig-parted's file, as text or a map, from which the chart makes a ConfigMap, or
  configMap: "" # an existing one with the key config.yaml. With neither, there are only the built-in names
autoRepair:
  enabled: false # the agent drains and resets a GPU whose fault needs a reset
  limit: null # the most repairs of one GPU in 24 hours. null: 2
  maxFaulty: null # if more of a node's GPUs than this need a reset at once, none is repaired. null: 2
dra:
  enabled: false # the DRA driver gpu.nvidia.com and its DeviceClasses; needs Kubernetes 1.34
  unassigned: dra # who gets the GPUs that no assignment names: dra, kubernetes (the device plugin) or none
  featureGates: {} # NVIDIA's, such as DynamicMIG: true
  consumableShares: null # memory, unlimited or a number; needs the gate ConsumableShares
  lostGpuTaint: null # NoExecute evicts the pods of a lost GPU; needs the gate NVMLDeviceHealthCheck
  # DRA also serves the pods that ask for this resource; "" for none. null: nvidia.com/gpu if unassigned is dra
  extendedResourceName: null
  # If you set that to nvidia.com/gpu yourself, the plugin's resource becomes nvidia.com/gpu-plugin, as 1.34 needs
  renamePlugin: true
  port: 9412
  resources:
    requests:
      cpu: 10m
      memory: 64Mi
fabric:
  enabled: false # the fabric controller, and DRA; needs the cluster's gate DRADeviceBindingConditions
  config: null # the fabric file, as text or a map, from which the chart makes a ConfigMap, or
  configMap: "" # an existing one with the key fabric.yaml
  credentialsSecret: gpuplug-fabric # mounted at /etc/gpuplug-credentials; "" for none
  namespace: gpuplug-fabric # the controller may write every ConfigMap there, so let it hold nothing else
  createNamespace: true
  idleSeconds: null # from a GPU's last claim to its detach
  deadlineSeconds: null # from an allocation to its failure
  retrySeconds: null # for which a GPU that failed is withdrawn
  pollSeconds: null # between two lists of the fabric's GPUs
  replicas: 2 # one leads
  runAsUser: 65534 # also its group; "" leaves both to the cluster, as OpenShift requires
  port: 9413
  priorityClassName: system-cluster-critical
  nodeSelector: {}
  tolerations: []
  resources:
    requests:
      cpu: 10m
      memory: 64Mi
podMonitor:
  enabled: false # for the Prometheus Operator: every daemon's /metrics, and the agent's /metrics/gpus
  labels: {} # those that your Prometheus selects PodMonitors by, such as release: kube-prometheus-stack
  namespace: null # null: that of the pods
  interval: null # such as 30s. null: Prometheus's own
  gpuMetrics: true # false: /metrics/gpus is not scraped
  dcgmMetrics: true # false, beside a real dcgm-exporter: its DCGM_ series are dropped, and the gpuplug_ ones stay
  honorLabels: true # false: a workload is in exported_pod, exported_namespace and exported_container
prometheusRule:
  enabled: false # the alerts
  labels: {}
  namespace: null
grafanaDashboard:
  enabled: false # a ConfigMap for Grafana's sidecar
  labels: {} # besides grafana_dashboard: "1", which these can change
  annotations: {} # such as the one that names a folder
  namespace: null
installCRDs: null # also the roles gpuplug-viewer, -operator and -top. null: unless another release or kubectl made them
admissionPolicies: null # confine each token to its own node and gpuplug's own fields. null: from Kubernetes 1.30
port: 9410 # the plugin's /healthz, /readyz and /metrics
logLevel: null
logFormat: null # text or json
excludeDevices: null
createDeviceNodes: null # false: never have the host's nvidia-modprobe make missing nodes
simulate: null # a simulated host, such as a100
env: {} # further variables for every container, by name; these win
kubeletRootDir: /var/lib/kubelet # its --root-dir, which moves pod-resources and DRA's folders but not device-plugins
hostRootPropagation: HostToContainer # None, where the host's / is not a shared mount
# The host's folders, besides kubeletRootDir, mps.root and nvidiaDriverRoot. gpuplug on the host must be given the same.
hostPaths:
  state: /var/lib/gpuplug # must outlive a reboot
  run: /run/gpuplug # must not
  config: /etc/gpuplug # assignments; under /etc, it need not exist
  cdiStatic: /etc/cdi # holds' specs, which go to `cdi` where this is read-only; under /etc, it need not exist
  cdi: /var/run/cdi
  devicePlugins: /var/lib/kubelet/device-plugins
  root: /
  etc: /etc
  sys: /sys
  dev: /dev
priorityClassQuota: false # a ResourceQuota that admits the pods' priority classes, which GKE asks for outside kube-system
securityContextConstraints: "" # OpenShift: the SCC that the DaemonSet's account may use, such as privileged
