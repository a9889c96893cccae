"""Rewrites of Attention nodes, and the choice of a form for each attention of an export."""
