"""Reading text from outside: files within a limit, YAML and JSON, quantities."""
