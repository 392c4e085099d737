"""Penalties, as the solver sees them."""
