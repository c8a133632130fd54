"""The event journal: writing, signing and sending it."""
