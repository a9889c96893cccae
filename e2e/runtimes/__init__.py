"""The shipped targets: making them, proving them on their runtimes, and their page."""
