"""The torch back end: the reference in tests, and the path to CUDA and MPS."""
