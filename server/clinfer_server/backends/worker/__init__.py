"""Worker processes, in which the `cpu` and `reference` backends run.

A network has a worker of its own on each of the two, so a crash, a run that is stopped or a lack of memory
touches no other network. In the server are `handle.py` and `launcher.py`; in the child processes,
`fork_server.py` and `child.py`. The rest is used on both sides.
"""
