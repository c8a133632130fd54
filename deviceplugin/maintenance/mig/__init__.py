"""MIG layouts: from a config to a plan for each GPU, and from the plan to the hardware."""
