"""Random programs of several steps, and whole architectures, at several shapes."""
