"""The optional C++ kernel: its sources, and `_library`, which loads it."""
