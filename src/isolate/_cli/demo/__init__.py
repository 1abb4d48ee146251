"""Shows real faults, each without isolate and then with it."""
