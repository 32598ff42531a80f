"""`feedline bench`: loaders take turns on the same work, each in a process of its own."""
