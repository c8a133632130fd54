"""What each GPU, pod and hold is doing. Nothing here takes part in a change of owner."""
