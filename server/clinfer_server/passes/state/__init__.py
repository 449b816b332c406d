"""A network's state: the outputs that feed inputs, their first values, and the caches that grow in place."""

from clinfer_server.passes.state.description import State, describe_state

__all__ = ["State", "describe_state"]
