description: 8 x B200 180 GB on NVSwitches, two NUMA nodes
gpus:
  - &b200
    uuid: GPU-b36ad688-f2fe-4e13-ad83-b3f0a7c586c9
    name: NVIDIA B200
    memoryMib: 183359
    computeCapability: [10, 0]
    nvswitchLinks: 18
    minor: 0
    pci: "0000:1b:00.0"
    numa: 0
  - {<<: *b200, uuid: GPU-3af49f0b-7c97-46c9-aa3b-147ba3371e78, minor: 1, pci: "0000:43:00.0", numa: 0}
  - {<<: *b200, uuid: GPU-33e97293-e5ff-4469-9463-a7968d70e388, minor: 2, pci: "0000:52:00.0", numa: 0}
  - {<<: *b200, uuid: GPU-517c9189-abe9-4dc0-9a2a-e561393984b0, minor: 3, pci: "0000:61:00.0", numa: 0}
  - {<<: *b200, uuid: GPU-6fc75353-b37a-4265-b144-a6b4d4dfc913, minor: 4, pci: "0000:9d:00.0", numa: 1}
  - {<<: *b200, uuid: GPU-f04e31fa-4795-491f-83ea-0072c6308daf, minor: 5, pci: "0000:c3:00.0", numa: 1}
  - {<<: *b200, uuid: GPU-712b5957-cb63-41e2-8041-cb4c87c2cd10, minor: 6, pci: "0000:d1:00.0", numa: 1}
  - {<<: *b200, uuid: GPU-acec4c06-d206-4f0f-9c5c-c75232ac5a49, minor: 7, pci: "0000:df:00.0", numa: 1}
