"""Methods that end in a fixed number of steps: factorisations, subset searches and closed forms."""
