"""The agent's side of the cluster's objects: GPUHolds in, and statuses, the GPUNode and Events out."""
