"""What runs the image steps: the DALI graph and the tuned CPU path."""
