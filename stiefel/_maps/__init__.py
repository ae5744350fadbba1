"""The retractions, the polar factor, logarithms, and their derivatives."""
