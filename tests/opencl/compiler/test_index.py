"""The index algebra against plain integers."""

import itertools
import math
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from clinfer_server.backends.opencl.compiler.ir import index as ix

SYMBOLS, LOOPS = ("m", "n"), ("i", "j", "k")
SIZES = st.tuples(st.integers(1, 9), st.integers(1, 9))
DIVISORS = st.one_of(
    st.integers(1, 12), st.sampled_from([*SYMBOLS, (operator.mul, "m", 2), (operator.add, "n", 1)])
)


def formulas(*names):
    """Trees of (function, left, right), which work on integers and on the algebra alike."""
    return st.recursive(
        st.one_of(st.integers(-9, 16), st.sampled_from(names), st.sampled_from(names)),
        lambda parts: st.one_of(
            st.tuples(
                st.sampled_from([operator.add, operator.add, operator.sub, operator.mul]), parts, parts
            ),
            st.tuples(st.sampled_from([operator.floordiv, operator.mod]), parts, DIVISORS),
        ),
        max_leaves=7,
    )


def apply(formula, names):
    if isinstance(formula, tuple):
        function, left, right = formula
        return function(apply(left, names), apply(right, names))
    return names.get(formula, formula)


class World:
    """Two open sizes and three loops."""

    def __init__(self, example=(3, 4)):
        self.guards = {}
        m, n = (ix.Symbol(size, self.guards) for size in example)
        self.atoms = {"m": m, "n": n, "i": ix.Variable(4), "j": ix.Variable(m.index), "k": ix.Variable(3)}
        self.names = {name: atom.index for name, atom in self.atoms.items()}

    def points(self, sizes):
        for loops in itertools.product(range(4), range(sizes[0]), range(3)):
            yield dict(zip((*SYMBOLS, *LOOPS), (*sizes, *loops), strict=True))

    def value(self, size, point):
        return ix.evaluate(size, {self.atoms[name]: value for name, value in point.items()})

    def holds(self, point):
        return all((self.value(size, point) < 0) == negative for size, negative in self.guards.items())


@settings(max_examples=400)
@given(formulas(*SYMBOLS, *LOOPS), SIZES, DIVISORS)
def test_arithmetic_bounds_and_strides(formula, sizes, limit):
    world = World()
    size = apply(formula, world.names)
    is_within, stride = ix.is_within(size, apply(limit, world.names)), ix.stride_of(size, world.atoms["i"])
    for point in world.points(sizes):
        value = apply(formula, point)
        assert world.value(size, point) == value
        assert not is_within or 0 <= value < apply(limit, point)
        assert not ix.is_multiple(size, 4) or value % 4 == 0
        if stride is not None:
            assert value == apply(formula, point | {"i": 0}) + point["i"] * world.value(stride, point)


@given(formulas(*SYMBOLS, *LOOPS), formulas("m", "j", "k"), SIZES)
def test_substitution(formula, inner, sizes):
    world = World()
    size = ix.substitute(apply(formula, world.names), {world.atoms["i"]: apply(inner, world.names) % 4})
    for point in world.points(sizes):
        assert world.value(size, point) == apply(formula, point | {"i": apply(inner, point) % 4})


@settings(max_examples=200)
@given(formulas(*SYMBOLS), formulas(*SYMBOLS), SIZES, st.sampled_from(["<", ">=", "same", "int"]))
def test_an_answer_holds_wherever_its_guards_do(left, right, example, question):
    ask = {"<": operator.lt, ">=": operator.ge, "same": ix.same, "int": lambda a, b: int(a)}[question]
    world = World(example)
    answer = ask(apply(left, world.names), apply(right, world.names))
    assert world.holds(dict(zip(SYMBOLS, example, strict=True)))
    for sizes in itertools.product(range(1, 10), repeat=2):
        if world.holds(point := dict(zip(SYMBOLS, sizes, strict=True))):
            assert ask(apply(left, point), apply(right, point)) == answer


@given(st.lists(st.one_of(st.integers(1, 7), st.sampled_from(SYMBOLS)), min_size=1, max_size=4))
def test_splitting_a_position_and_joining_it_costs_nothing(dimensions):
    world = World()
    shape = [apply(size, world.names) for size in dimensions]
    position = ix.Variable(math.prod(shape)).index
    assert ix.flatten(ix.unflatten(position, shape), shape) == position
    index = tuple(ix.Variable(size).index for size in shape)
    assert ix.unflatten(ix.flatten(index, shape), shape) == index


@settings(max_examples=400)
@given(formulas(*SYMBOLS, *LOOPS), SIZES, SIZES)
def test_a_magnitude_bounds_its_position_for_any_shape(formula, example, sizes):
    world = World(example)
    bound = ix.magnitude(apply(formula, world.names))
    assert not ix.variables_of(bound)
    for point in world.points(sizes):
        assert abs(apply(formula, point)) <= world.value(bound, point)


def test_remainders_do_not_loosen_a_magnitude():
    shape = (16, 1000, 1000)
    channel, row, column = ix.unflatten(ix.Variable(math.prod(shape)).index, shape)
    assert ix.magnitude(ix.flatten((column, row, channel), shape[::-1])) < 2 * math.prod(shape)


def test_a_position_that_fits_is_guarded():
    world = World()
    assert ix.fits(world.names["j"] * world.names["n"])
    assert world.holds({"m": 2**15, "n": 2**15})
    assert not world.holds({"m": 2**16, "n": 2**16})
