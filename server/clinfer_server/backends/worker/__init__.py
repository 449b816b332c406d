"""Worker processes, all forked from one fork server.

A network has a worker of its own on `cpu`, and one on `reference`, so a crash, a run that is stopped or a
lack of memory touches no other network. `handle.py` is the server's side of those, and `child.py` theirs.
The compile workers belong to no network. Their two sides are `compile_pool.py` and `compile_child.py`.
"""
