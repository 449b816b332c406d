import itertools

from hypothesis import given
from hypothesis import strategies as st

from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.memory_plan import Block, plan_arena
from clinfer_server.backends.opencl.compiler.size_function import SizeFunctionWriter, tuple_of

BLOCKS = st.builds(
    lambda size, first, steps: Block(size, first, first + steps),
    st.integers(0, 50),
    st.integers(0, 12),
    st.integers(0, 6),
)


def planned(example, blocks):
    """The offsets and the arena's size for `blocks`, from a plan for the sizes in `example`."""
    writer, symbols = SizeFunctionWriter(), [ix.Symbol(block.size, {}) for block in example]
    offsets, size = plan_arena(example, [writer.size(symbol.index) for symbol in symbols], writer)
    function = writer.finish(tuple_of([tuple_of(offsets), size]))
    return function({symbol: block.size for symbol, block in zip(symbols, blocks, strict=True)})


@given(st.lists(st.tuples(BLOCKS, st.integers(0, 50)), max_size=25), st.booleans())
def test_blocks_that_are_alive_together_do_not_overlap(pairs, is_example):
    example = [block for block, _ in pairs]
    blocks = example if is_example else [block._replace(size=size) for block, size in pairs]
    offsets, size = planned(example, blocks)
    spans = [set(range(offset, offset + block.size)) for offset, block in zip(offsets, blocks, strict=True)]
    for (a, a_span), (b, b_span) in itertools.combinations(zip(blocks, spans, strict=True), 2):
        assert a.last < b.first or b.last < a.first or a_span.isdisjoint(b_span)
    assert set().union(*spans) <= set(range(size))
    assert size <= sum(block.size for block in blocks)


@given(st.integers(1, 50), st.integers(2, 30))
def test_a_chain_of_equal_layers_needs_room_for_two(size, layers):
    blocks = [Block(size, step, step + 1) for step in range(layers)]
    assert plan_arena(blocks, [size] * layers, SizeFunctionWriter())[1] == 2 * size
    assert planned(blocks, [block._replace(size=7 * size) for block in blocks])[1] == 14 * size
