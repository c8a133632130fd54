# The MIG layouts of maintained.yaml, in mig-parted's format. Each differs from `usual` on one GPU.
version: v1
mig-configs:
  usual:
    - {devices: [0, 1, 3, 4], mig-enabled: false}
    - &split {devices: [2], mig-enabled: true, mig-devices: {3g.40gb: 1, 2g.20gb: 1}}
  smaller-instances:
    - {devices: [0, 1, 3, 4], mig-enabled: false}
    - {devices: [2], mig-enabled: true, mig-devices: {3g.40gb: 1, 1g.10gb: 3}}
  second-hopper:
    - {devices: [0, 1, 4], mig-enabled: false}
    - *split
    - {devices: [3], mig-enabled: true, mig-devices: {1g.20gb: 4}}
  ampere:
    - {devices: [0, 1, 3], mig-enabled: false}
    - *split
    - {device-filter: "0x20F110DE", devices: all, mig-enabled: true, mig-devices: {3g.20gb: 2}}
  too-much:
    - {devices: [0, 1, 3, 4], mig-enabled: false}
    - {devices: [2], mig-enabled: true, mig-devices: {3g.40gb: 2, 1g.10gb: 1}}
