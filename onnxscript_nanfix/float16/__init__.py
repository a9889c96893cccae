"""`to_float16()`."""
