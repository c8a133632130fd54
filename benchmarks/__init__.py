"""Measurements beside their floors and targets. See docs/reference/performance.md."""
