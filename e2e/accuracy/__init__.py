"""The error of each elementwise fix in ULP, against mpmath."""
