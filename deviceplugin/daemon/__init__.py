"""What every long-running command shares: the runner, its probes, and the GPU snapshot."""
