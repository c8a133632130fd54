"""Pure decisions of the device plugin: what is offered, answered, preferred and reported."""
