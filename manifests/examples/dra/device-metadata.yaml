# The claim template for a KubeVirt VM, and a pod that finds its GPU's PCI address as KubeVirt does, without root.
# Needs the gates PassthroughSupport and DeviceMetadata, and the cluster's gate DRAPartitionableDevices.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: vm-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: vfio.gpu.nvidia.com
      config:
        - opaque:
            driver: gpu.nvidia.com
            parameters:
              apiVersion: resource.nvidia.com/v1beta1
              kind: VfioDeviceConfig
              iommu:
                backendPolicy: LegacyOnly
                enableAPIDevice: true
---
apiVersion: v1
kind: Pod
metadata:
  name: pci-address
spec:
  securityContext:
    runAsNonRoot: true
    runAsUser: 107
  resourceClaims:
    - name: gpu
      resourceClaimTemplateName: vm-gpu
  containers:
    - name: main
      image: debian:bookworm-slim
      command:
        - sh
        - -c
        - |
          cd /var/run/kubernetes.io/dra-device-attributes/resourceclaimtemplates/gpu/gpu || exit
          sed -n '1s/.*pciBusID": {"string": "\([^"]*\)".*/\1/p' *-metadata.json
          trap exit TERM; sleep infinity & wait
      resources:
        claims: [{name: gpu}]
