"""One engine whose workers are the sandboxes, with two faces: DataLoader and Batcher. This package needs torch."""
