"""The compiled CPU kernels: finding, choosing and calling them."""
