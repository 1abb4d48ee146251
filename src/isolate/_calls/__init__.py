"""The decorator: what it makes of functions, objects and classes, and how each call reaches a sandbox."""
