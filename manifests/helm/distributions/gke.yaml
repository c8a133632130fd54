# GKE Standard.
priorityClassQuota: true # outside kube-system, GKE admits a system-critical pod only under a quota
nodeSelector: # the label that keeps GKE's own device plugin off a node pool
  gke-no-default-nvidia-gpu-device-plugin: "true"
deviceListStrategy: cdi-cri # its nodes have no NVIDIA runtime
failOnInitError: false # the pod waits for the driver's installer
