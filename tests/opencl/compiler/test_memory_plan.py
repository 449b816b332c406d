import itertools

from hypothesis import given
from hypothesis import strategies as st

from clinfer_server.backends.opencl.compiler.memory_plan import Block, plan_arena

BLOCKS = st.builds(
    lambda size, first, steps: Block(size, first, first + steps),
    st.integers(0, 50),
    st.integers(0, 12),
    st.integers(0, 6),
)


@given(st.lists(BLOCKS, max_size=25))
def test_blocks_that_are_alive_together_do_not_overlap(blocks):
    offsets, size = plan_arena(blocks)
    spans = [set(range(offset, offset + block.size)) for offset, block in zip(offsets, blocks, strict=True)]
    for (a, a_span), (b, b_span) in itertools.combinations(zip(blocks, spans, strict=True), 2):
        assert a.last < b.first or b.last < a.first or a_span.isdisjoint(b_span)
    assert set().union(*spans) <= set(range(size))
    assert size <= sum(block.size for block in blocks)


@given(st.integers(1, 50), st.integers(2, 30))
def test_a_chain_of_equal_layers_needs_room_for_two(size, layers):
    assert plan_arena([Block(size, step, step + 1) for step in range(layers)])[1] == 2 * size
