# OpenShift.
securityContextConstraints: privileged # for the host's folders and processes
deviceListStrategy: envvar,cdi-cri # CRI-O reads CDI, with or without NVIDIA's runtime
failOnInitError: false # the pod waits on a node with no GPU, and for the GPU Operator's driver
fabric:
  runAsUser: "" # OpenShift refuses a fixed user, and picks one from the namespace's range
