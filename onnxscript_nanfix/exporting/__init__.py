"""`export()` and `translation_table()`."""
