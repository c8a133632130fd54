"""Pure decisions of the device plugin: what is offered, answered and preferred."""
