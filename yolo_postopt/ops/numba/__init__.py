"""The Numba back end: kernels over flat batches. Arguments are trusted; there are no bounds checks."""
