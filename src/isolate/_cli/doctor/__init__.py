"""Reports what in an environment can crash or hang data loading. It also holds what `check` shares with `doctor`.

The child processes import this package too, and must start with few modules loaded, so this file imports nothing.
"""
