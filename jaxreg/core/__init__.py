"""Pytrees, linear algebra, control flow and failure: nothing here knows about regression."""
