"""What both ends share: recipes, messages, keyed randomness and errors. No I/O."""
