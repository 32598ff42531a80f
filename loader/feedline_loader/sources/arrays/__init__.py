"""`Arrays`: NumPy arrays with a row for each sample, in .npy and .npz files."""
