"""NVIDIA's tensor cores, through inline PTX: `mma.sync` from Ampere on, and `wgmma` on Hopper."""
