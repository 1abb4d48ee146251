"""Loads the sample of a report again, and traces a delayed crash to the earlier sample that caused it."""
