"""One file for each method. They share the parts in `base`, `problem`, `linear` and `penalised`."""
