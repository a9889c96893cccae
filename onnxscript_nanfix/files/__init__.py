"""Loading and saving. torch is imported only inside the functions that read its formats."""
