"""The two loaders, DataLoader and Batcher, and the engine under both. This package needs torch.

Batcher also runs on systems without sandboxes. So it, and the sources and tasks that it imports, must not import the C
helper or what only Linux has. engine.py is the way to all that does.
"""
