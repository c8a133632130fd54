"""`gpuplug helper`: the few things that need root, for an agent that is not."""
