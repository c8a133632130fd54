"""Pure decisions of the fabric controller: what to publish, attach and detach, and what to tell a claim."""
