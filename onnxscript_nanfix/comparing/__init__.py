"""Comparing results and reporting on them, without torch."""
