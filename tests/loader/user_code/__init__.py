"""A package, so that its tests can share one private server."""
