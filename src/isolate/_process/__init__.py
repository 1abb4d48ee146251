"""A sandbox's life: start, serve, watch, retry, stop."""
