"""What a capture assumed about sizes, and what the model does at the others."""
