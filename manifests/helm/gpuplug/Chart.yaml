apiVersion: v2
name: gpuplug
description: A Kubernetes device plugin for NVIDIA GPUs that takes the values of NVIDIA's chart
type: application
# A checkout is no release. `make dist` gives the package the version in setup.cfg, as its version and its appVersion.
version: 0.0.0
