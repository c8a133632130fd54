description: Six H100s whose sensors all differ, the last in MIG mode
gpus:
  - &h100
    uuid: GPU-e2e00000-0000-4000-8000-000000000000
    name: NVIDIA H100 PCIe
    memoryMib: 80000
    computeCapability: [9, 0]
    minor: 0
    pci: "0000:10:00.0"
    readings: {temperature: 60, powerWatts: 200, smClockMhz: 1400, tensorActive: 10, throttledBy: [power-cap]}
  - <<: *h100
    uuid: GPU-e2e00000-0000-4000-8000-000000000001
    minor: 1
    pci: "0000:11:00.0"
    readings: {temperature: 61, powerWatts: 201, smClockMhz: 1401, tensorActive: 11}
  - <<: *h100
    uuid: GPU-e2e00000-0000-4000-8000-000000000002
    minor: 2
    pci: "0000:12:00.0"
    readings: {temperature: 62, powerWatts: 202, smClockMhz: 1402, tensorActive: 12}
  - <<: *h100
    uuid: GPU-e2e00000-0000-4000-8000-000000000003
    minor: 3
    pci: "0000:13:00.0"
    readings: {temperature: 63, powerWatts: 203, smClockMhz: 1403, tensorActive: 13}
  - <<: *h100
    uuid: GPU-e2e00000-0000-4000-8000-000000000004
    minor: 4
    pci: "0000:14:00.0"
    readings: {temperature: 64, powerWatts: 204, smClockMhz: 1404, tensorActive: 14}
  - <<: *h100
    uuid: GPU-e2e00000-0000-4000-8000-000000000005
    minor: 5
    pci: "0000:15:00.0"
    readings: {temperature: 65, powerWatts: 205, smClockMhz: 1405}
    mig:
      - {uuid: MIG-e2e00000-0000-4000-8000-000000000052, gi: 2, slices: 3, memoryMib: 40000, readings: {tensorActive: 15}}
