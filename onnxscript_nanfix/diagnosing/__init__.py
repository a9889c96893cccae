"""`diagnose()`: the node at which a file departs from a reference."""
