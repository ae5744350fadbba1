"""Non-smooth terms and further constraints, by one augmented Lagrangian."""
