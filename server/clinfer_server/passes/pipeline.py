"""The pass pipeline, run on a graph and then on its subgraphs."""

from collections.abc import Collection

from clinfer_server.graph import Graph
from clinfer_server.graph.defaults import without_defaults
from clinfer_server.graph.inference import infer_tensors
from clinfer_server.graph.structure import prune, with_subgraphs
from clinfer_server.passes.channel_affine import fold_channel_affine
from clinfer_server.passes.common_subexpressions import eliminate_common_subexpressions
from clinfer_server.passes.constant_folding import fold_constants
from clinfer_server.passes.editor import Editor
from clinfer_server.passes.identities import remove_identities
from clinfer_server.passes.loop_carried import capture_carried_constants, stack_sequences
from clinfer_server.passes.matmul_scales import move_matmul_scales
from clinfer_server.passes.padding import fold_padding
from clinfer_server.passes.rotary_halves import fuse_rotary_halves
from clinfer_server.passes.sibling_matmuls import merge_sibling_matmuls
from clinfer_server.passes.transposes import merge_transposes

_PASSES = (
    remove_identities,
    fold_constants,
    capture_carried_constants,
    stack_sequences,
    merge_transposes,
    remove_identities,
    fuse_rotary_halves,
    eliminate_common_subexpressions,
    fold_padding,
    fold_channel_affine,
    move_matmul_scales,
    merge_sibling_matmuls,
)


def simplify(graph: Graph, keep: Collection[str] = ()) -> Graph:
    """An equivalent graph that does less work. The nodes named in `keep` stay, unless nothing uses them."""
    return infer_tensors(without_defaults(_simplified(graph, frozenset(keep), None)))


def _simplified(graph: Graph, keep: Collection[str], outer: Editor | None) -> Graph:
    editor = Editor(prune(graph), keep, outer)
    for run_pass in _PASSES:
        run_pass(editor)
    for node in editor.all_nodes():
        if any(node.subgraphs):
            editor.replace(node, with_subgraphs(node, lambda inner: _simplified(inner, keep, editor)))
    return editor.finish()
