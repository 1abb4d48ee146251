"""Loads a dataset serially, from threads and in workers, compares the samples, and tries the cures for a fault."""
