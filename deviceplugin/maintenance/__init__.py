"""Resets and MIG layouts: the work that the agent or a command does on GPUs that it holds."""
