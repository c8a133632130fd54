"""Pure decisions of the agent: who is to own what, and whether a GPU is free."""
