"""The data as models see it: checked, centred, weighted and cut into folds."""
