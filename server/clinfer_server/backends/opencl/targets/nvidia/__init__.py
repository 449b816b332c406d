"""NVIDIA's targets: tensor cores through inline PTX, by `mma.sync` from Ampere on and `wgmma` on Hopper.

They extend `targets.gpu` and keep OpenCL's terms: a work-item is CUDA's thread, a work-group its block, a
compute unit its multiprocessor, and local memory its shared memory.
"""
