"""The commands of `python -m isolate`."""
