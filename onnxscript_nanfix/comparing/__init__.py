"""Run two sides, compare them, place the fault and report it. It needs no torch."""
