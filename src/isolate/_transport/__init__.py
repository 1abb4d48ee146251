"""Moves Python objects between two processes: shared blocks, the codec and the channel."""
