"""`enforce`, which makes any torch optimizer keep the constraints of a module."""
