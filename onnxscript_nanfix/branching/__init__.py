"""What a model does beyond its example: one tree of captures, for sizes and values alike."""
