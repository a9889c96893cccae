"""The mathematics, by family. Nothing here knows of torch or of a runtime."""
