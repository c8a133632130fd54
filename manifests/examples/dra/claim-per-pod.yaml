# Two pods, each with a GPU of its own. See it with: kubectl exec own-gpu-1 -- ls /dev
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
---
apiVersion: v1
kind: Pod
metadata:
  name: own-gpu-1
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: one-gpu
  containers:
    - name: main
      image: debian:bookworm-slim
      command: [sh, -c, "trap exit TERM; sleep infinity & wait"]
      resources:
        claims: [{name: gpu}]
---
apiVersion: v1
kind: Pod
metadata:
  name: own-gpu-2
spec:
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: one-gpu
  containers:
    - name: main
      image: debian:bookworm-slim
      command: [sh, -c, "trap exit TERM; sleep infinity & wait"]
      resources:
        claims: [{name: gpu}]
