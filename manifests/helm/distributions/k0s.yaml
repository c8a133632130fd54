# k0s. Before containerd 2, turn CDI on in a file in /etc/k0s/containerd.d.
kubeletRootDir: /var/lib/k0s/kubelet # device-plugins stays in /var/lib/kubelet
deviceListStrategy: envvar,cdi-cri # NVIDIA's runtime is not the default, and with CDI a pod needs no runtime class
failOnInitError: false # the pod waits on a node with no GPU
