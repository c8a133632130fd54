"""The GPU labels alone, for a node whose GPUs another device plugin serves."""
