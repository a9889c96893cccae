"""`measure()`: try every witness and every cure on a runtime."""
