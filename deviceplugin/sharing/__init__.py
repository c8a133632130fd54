"""MIG, time-slicing and MPS: the shape in which a GPU is offered, and how that shape changes."""
