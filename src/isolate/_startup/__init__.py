"""What `python -m isolate run` does inside the script's interpreter, and what that interpreter was started with.

A module that is imported before the script costs time, and hides the script's own module of that name. So what runs
at start-up imports next to nothing.
"""
