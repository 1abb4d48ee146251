"""What knows about datasets: the decorator, their state and the two loaders."""
