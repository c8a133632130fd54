"""Pure decisions of the fabric controller: what to publish, attach and detach, and which conditions claims get."""
