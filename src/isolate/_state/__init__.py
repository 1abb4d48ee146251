"""Keeps a sandbox's copy of a dataset, its random generators and its modes in step with the caller's."""
