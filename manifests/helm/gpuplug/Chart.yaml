apiVersion: v2
name: gpuplug
description: A Kubernetes device plugin for NVIDIA GPUs that takes the values of NVIDIA's chart
type: application
version: 0.1.0
appVersion: 0.1.0
