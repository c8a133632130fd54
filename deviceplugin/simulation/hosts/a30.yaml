description: 2 x A30 24 GB joined by an NVLink bridge; MIG has four slices
gpus:
  - &a30
    uuid: GPU-5a30c1e4-7b92-4d06-8f3a-61d2e9b04c70
    name: NVIDIA A30
    memoryMib: 24576
    computeCapability: [8, 0]
    nvlinks: [1, 1, 1, 1]
    minor: 0
    pci: "0000:21:00.0"
    numa: 0
  - {<<: *a30, uuid: GPU-c83f07b9-2e54-4a18-b6d1-94a7f5e3280d, minor: 1, pci: "0000:41:00.0", nvlinks: [0, 0, 0, 0]}
