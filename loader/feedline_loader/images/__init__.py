"""Encoded images: their sizes, their faults, and the forms that DALI does not decode."""
