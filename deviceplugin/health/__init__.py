"""Whether each GPU is healthy, why not, and how it returns."""
