# Talos. Outside kube-system, label the namespace pod-security.kubernetes.io/enforce=privileged.
deviceListStrategy: envvar,cdi-cri # NVIDIA's runtime is not the default, and with CDI a pod needs no runtime class
failOnInitError: false # the pod waits on a node with no GPU
hostPaths: # the one folder that its containerd reads
  cdi: /run/cdi
  cdiStatic: /run/cdi
