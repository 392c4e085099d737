"""Linear smoothers of one training set."""
