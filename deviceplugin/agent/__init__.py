"""`gpuplug agent`, which moves GPUs between owners, and the side of its files that the commands use."""
