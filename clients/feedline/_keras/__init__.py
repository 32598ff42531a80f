"""Following Keras's `fit` on any back end. The `keras` and `tensorflow` adapters share this."""
