"""`feedline doctor`. It reports missing packages, so it must work with only the `cli` extra."""
