# k3s. Before containerd 2, turn CDI on in its config template, or give GPU pods `runtimeClassName: nvidia`.
deviceListStrategy: envvar,cdi-cri # NVIDIA's runtime is not the default, and with CDI a pod needs no runtime class
failOnInitError: false # the pod waits on a node with no GPU
