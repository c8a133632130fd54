"""`gpuplug explain`: the way of a pod's GPUs, as the API server shows it. Only `observe` does I/O."""
