"""What the GPUs are doing, and for which pod or hold."""
