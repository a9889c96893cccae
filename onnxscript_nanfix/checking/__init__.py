"""Compare an export with eager, and find the operator and the line at fault."""
