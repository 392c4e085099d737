"""The one fold loop, and everything between a verb and a model."""
