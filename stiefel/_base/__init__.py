"""Dtypes, devices, names, and every use of a private torch name."""
