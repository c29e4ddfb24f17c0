"""The GPU back end: Triton kernels with one summation order for any number of rows, replayed as CUDA graphs.

Three rules keep a row's bits the same in any company:

- Tiles depend on the weights and on the GPU, never on the rows.
- No kernel is specialized on its number of rows, so one binary serves all of them.
- Matrices are contiguous and aligned, since Triton lays out a reduction by what it knows of a pointer.
"""
