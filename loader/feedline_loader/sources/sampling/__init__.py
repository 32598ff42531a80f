"""The parts of sampling that depend on the data: class subsets, splits, and weights."""
