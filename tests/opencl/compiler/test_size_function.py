"""A generated size function gives what the index algebra's own evaluation gives."""

from hypothesis import given
from hypothesis import strategies as st

from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.size_function import SizeFunctionWriter, tuple_of

OPERATIONS = (
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b,
    lambda a, b: a // (b * b + 1),
    lambda a, b: a % (b * b + 1),
    lambda a, b: ix.magnitude(a - b),
)
STEPS = st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 20), st.integers(0, 20))


@given(st.lists(STEPS, max_size=6), st.integers(-9, 2**40), st.tuples(*[st.integers(1, 2**31)] * 2))
def test_sizes_are_exact_whatever_their_sign_and_magnitude(steps, constant, given_values):
    symbols = [ix.Symbol(example, {}) for example in (3, 128)]
    sizes = [constant, *(symbol.index for symbol in symbols)]
    for operation, a, b in steps:
        sizes.append(operation(sizes[a % len(sizes)], sizes[b % len(sizes)]))
    writer, values = SizeFunctionWriter(), dict(zip(symbols, given_values, strict=True))
    function = writer.finish(tuple_of(map(writer.size, sizes)))
    assert function(dict(values)) == tuple(ix.evaluate(size, values) for size in sizes)
