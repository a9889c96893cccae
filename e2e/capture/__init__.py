"""What `export()` does before any translation runs."""
