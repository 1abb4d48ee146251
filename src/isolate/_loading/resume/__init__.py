"""A loader's `state_dict()` and `load_state_dict()`. docs/formats.md lists what a state holds."""
