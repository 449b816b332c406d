"""AppendToCache, the runtime's own operator for a cache that grows in place. No model file may use it.

A pool is an input of [planes, entries, entry size]. It holds many caches of many sequences: each cache has
some planes, and each sequence a run of entries. The operator writes the new entries at the end of each row's
run, in the pool itself, and gives the whole run as the tensor that `Concat(past, new)` would be.

| input | |
| --- | --- |
| pool | |
| new | [rows, ..., new entries, ...], with the entries on `axis` |
| starts | int32 [rows, past and new entries]. Each element is where that row's run starts. |
| count | how many new entries the host has made room for |
| plane | the cache's first plane |
| lengths | optional: each row's own entries, if rows are padded. The padding reads as zeros. |
"""

from clinfer_server.graph.graph import Node

DOMAIN, OP = "clinfer", "AppendToCache"
FULL_NAME = f"{DOMAIN}.{OP}"
POOL, NEW, STARTS, COUNT, PLANE, LENGTHS = range(6)


def is_append(node: Node) -> bool:
    return node.op == OP and node.domain == DOMAIN
