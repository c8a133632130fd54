description: Two L40S, two H100 and an A100, all whole. Each minor is the GPU's index.
gpus:
  - &l40s
    uuid: GPU-e2e00000-0000-4000-8000-000000000000
    name: NVIDIA L40S
    memoryMib: 46068
    computeCapability: [8, 9]
    minor: 0
    pci: "0000:10:00.0"
  - {<<: *l40s, uuid: GPU-e2e00000-0000-4000-8000-000000000001, minor: 1, pci: "0000:11:00.0"}
  - &h100
    uuid: GPU-e2e00000-0000-4000-8000-000000000002
    name: NVIDIA H100 PCIe
    memoryMib: 81559
    computeCapability: [9, 0]
    minor: 2
    pci: "0000:12:00.0"
  - {<<: *h100, uuid: GPU-e2e00000-0000-4000-8000-000000000003, minor: 3, pci: "0000:13:00.0"}
  - uuid: GPU-e2e00000-0000-4000-8000-000000000004
    name: NVIDIA A100-PCIE-40GB
    memoryMib: 40960
    minor: 4
    pci: "0000:14:00.0"
