"""The GPU target, in plain OpenCL C 1.2, for many small work-items.

Its matmul is one of two kernels, as `tile_families` says. In the register-tiled GEMM (`register_matmul`),
each work-item sums a tile by itself. Both can multiply in half precision (`half_sums`).

The multistage GEMM has CUTLASS's hierarchy. A work-group computes one tile of the result (`tilings`), and
each of its subgroups (warps) a part of that tile (`inner_tile`). The main loop (`multistage`) walks along K,
the dimension that is summed over, and copies the operands into local memory as it goes (`staging`). The
operands A and B are called `left` and `right`. K is cut into K tiles, one for each pass of the main loop;
those into K blocks of 64 bytes, one for each pass of the inner tile; and those into chunks of 16 bytes, one
for each load.
"""
