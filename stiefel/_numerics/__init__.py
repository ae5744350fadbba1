"""Products, factorizations, series, roots and conjugate gradients, which know no manifold."""
