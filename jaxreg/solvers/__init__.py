"""One batched solver for every loss and penalty. Arrays are `(folds, lanes, ...)`."""
