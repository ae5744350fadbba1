"""The optional C++ kernel: its sources, their loader, and the only Python that calls them."""
