"""From a dead or stuck process to a Failure, its text and its file."""
