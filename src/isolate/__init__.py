"""Run native code under a lock or in a sandbox, and learn which sample and which library failed."""
