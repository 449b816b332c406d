"""RNN, GRU and LSTM. One matmul projects every step's input; then the steps are looped or unrolled."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import views
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Size
from clinfer_server.backends.opencl.compiler.ir.recurrence import Recurrence
from clinfer_server.backends.opencl.compiler.ir.reductions import reduction
from clinfer_server.backends.opencl.compiler.ir.tensor import Tensor, compute, copy, view
from clinfer_server.backends.opencl.compiler.ir.views import elementwise, expect
from clinfer_server.backends.opencl.compiler.lowering.operators.elementwise import EXPRESSIONS, convert
from clinfer_server.backends.opencl.compiler.lowering.operators.matmul import matmul
from clinfer_server.backends.opencl.compiler.lowering.operators.table import NodeContext, chosen, operator
from clinfer_server.backends.opencl.compiler.lowering.packing import arranged
from clinfer_server.backends.opencl.compiler.lowering.unrolling import at_step, stacked, step_numbers
from clinfer_server.backends.opencl.compiler.target import Target

_Activation = Callable[[Expr], Expr]

_MIN_STEPS = 8


def _affine(x: Expr, *, alpha: float = 1.0, beta: float = 0.0) -> Expr:
    return x * alpha + beta


def _scaled_tanh(x: Expr, *, alpha: float = 1.0, beta: float = 1.0) -> Expr:
    return ex.apply("tanh", x * beta) * alpha


def _thresholded(x: Expr, *, alpha: float = 1.0) -> Expr:
    """Unlike the operator ThresholdedRelu, it lets alpha itself through."""
    return ex.where(x >= alpha, x, 0)


_ACTIVATIONS: dict[str, tuple[Callable[..., Expr], tuple[str, ...]]] = {
    "affine": (_affine, ("alpha", "beta")),
    "scaledtanh": (_scaled_tanh, ("alpha", "beta")),
    "hardsigmoid": (EXPRESSIONS["HardSigmoid"], ("alpha", "beta")),
    "thresholdedrelu": (_thresholded, ("alpha",)),
    **{op.lower(): (EXPRESSIONS[op], ("alpha",)) for op in ("LeakyRelu", "Elu")},
    **{op.lower(): (EXPRESSIONS[op], ()) for op in ("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus")},
}


def times_row(weights: Tensor, state: Tensor, target: Target) -> Tensor:
    """A matrix-vector product, with the weights packed in panels whose height the target chooses."""
    count, hidden = weights.shape
    panel = target.recurrent_panel_rows(count)
    panels = arranged(views.reshape(weights, (count // panel, panel, hidden)), (0, 2, 1))

    def term(i: Shape, k: Shape) -> Expr:
        return state[0, k[0]] * panels[i[1] // panel, i[1] % panel, k[0]]

    return reduction("sum", (1, count), [hidden], term)


class _Cell(NamedTuple):
    """One direction of a layer. `weights` and `bias` are those of the state, with a block for each gate."""

    weights: Tensor
    bias: Tensor
    peepholes: Tensor | None
    activations: Sequence[_Activation]
    clip: float | None
    target: Target
    is_one_row: bool = False
    """Whether it is a step of a Recurrence, which computes one batch row and so needs no matmul tiles."""

    def recur(self, state: Tensor, first: int, gates: int) -> Tensor:
        hidden = self.weights.shape[1]
        weights, bias = (
            views.narrow(x, 0, first * hidden, gates * hidden) for x in (self.weights, self.bias)
        )
        if self.is_one_row:
            sums = times_row(weights, state, self.target)
        else:
            sums = matmul(state, views.transpose(weights, (1, 0)), self.target)
        return elementwise(Expr.__add__, sums, bias)

    def gate(self, sums: Tensor, number: int, i: Shape) -> Expr:
        return sums[(*i[:-1], number * self.weights.shape[1] + i[-1])]

    def activate(self, number: int, value: Expr) -> Expr:
        return self.activations[number](
            value if self.clip is None else ex.clamp(value, -self.clip, self.clip)
        )


_Advance = Callable[[_Cell, Tensor, Sequence[Tensor]], Callable[[Shape], Sequence[Expr]]]
"""From a step's projected input and the states, to the elements of the next states."""


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[_Activation]:
    """Each function takes the next alpha and beta, if it has a use for them."""
    left = {"alpha": list(alphas), "beta": list(betas)}
    for name in names:
        function, parameters = chosen("activation", name.lower(), _ACTIVATIONS)
        yield partial(function, **{each: left[each].pop(0) for each in parameters if left[each]})


def _run(
    cell: _Cell,
    advance: _Advance,
    inputs: Tensor,
    states: Sequence[Tensor],
    lengths: Tensor | None,
    backwards: bool,
) -> list[Tensor]:
    """Every step's output, then the last states."""
    length, batch, _ = inputs.shape

    def is_real(step: Size, row: Size) -> Expr:
        return ex.number(step) < ex.checked(lengths[(row,)], length + 1) if lengths else ex.TRUE

    def after(cell: _Cell, step: Size, first_row: Size, old: Sequence[Tensor], inside: Expr) -> list[Tensor]:
        """The next states of as many rows as `old` has. A step that is not `inside` changes nothing."""
        x = view(
            (old[0].shape[0], inputs.shape[2]), lambda i: inputs.load((step, first_row + i[0], i[1]), inside)
        )
        new = advance(cell, x, old)

        def element(which: int, i: Shape) -> Expr:
            return ex.where(inside & is_real(step, first_row + i[0]), new(i)[which], old[which][i])

        return [copy(view(x.shape, partial(element, which)), order=(0, 1)) for which, x in enumerate(old)]

    if _is_better_looped(cell, length, batch):
        each_step = partial(after, cell._replace(is_one_row=True), inside=ex.TRUE)
        every = Recurrence(states, length, each_step, backwards=backwards)
        history = [at_step(every, which) for which in range(len(states))]
        outputs, states = history[0], [at_step(x, 0 if backwards else length - 1) for x in history]
    else:
        outputs, *states = _unrolled(partial(after, cell), states, length, backwards)
    if not lengths:
        return [outputs, *states]
    last = (view(x.shape, partial(lambda x, i: ex.where(is_real(0, i[0]), x[i], 0), x)) for x in states)
    return [view(outputs.shape, lambda i: ex.where(is_real(*i[:2]), outputs[i], 0)), *last]


def _is_better_looped(cell: _Cell, length: Size, batch: Size) -> bool:
    weights, target = cell.weights.size, cell.target
    if not isinstance(weights, int) or not weights or (isinstance(length, int) and length < 2):
        return False
    return target.should_loop_recurrence(weights, length, batch)


def _unrolled(
    after: Callable[[Size, Size, Sequence[Tensor], Expr], list[Tensor]],
    states: Sequence[Tensor],
    length: Size,
    backwards: bool,
) -> list[Tensor]:
    steps, history = step_numbers(length, _MIN_STEPS)[:: -1 if backwards else 1], []
    for step in steps:
        states = after(step, 0, states, ex.TRUE if length == len(steps) else ex.within(step, length))
        history.append(states[0])
    return [views.narrow(stacked(history, steps), 0, 0, length), *states]


def _layer(
    advance: _Advance,
    gates: int,
    defaults: Sequence[str],
    tensors: Sequence[Tensor | None],
    *,
    hidden_size: int = 0,
    direction: str = "forward",
    layout: int = 0,
    activations: Sequence[str] = (),
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    context: NodeContext,
) -> list[Tensor]:
    x, w, r, bias, lengths, *initial, peepholes = [*tensors, *[None] * 8][:8]
    if not (x and w and r):
        raise ValueError("it needs the inputs X, W and R")
    directions = chosen(
        "direction", direction, {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    )
    if layout:
        x, initial = (
            views.transpose(x, (1, 0, 2)),
            [state and views.transpose(state, (1, 0, 2)) for state in initial],
        )
    (_, batch, width), hidden = x.shape, r.shape[-1]
    bias = bias or views.full((len(directions), 2 * gates * hidden), 0, x.dtype)
    states = [
        state or views.full((len(directions), batch, hidden), 0, x.dtype)
        for state in initial[: 1 + (gates == 4)]
    ]
    for name, given, shape in (
        ("W", w, (len(directions), gates * hidden, width)),
        ("R", r, (len(directions), gates * hidden, hidden)),
        ("B", bias, (len(directions), 2 * gates * hidden)),
        ("P", peepholes, (len(directions), 3 * hidden)),
        ("sequence_lens", lengths, (batch,)),
        *(("the initial state", state, (len(directions), batch, hidden)) for state in states),
    ):
        if given:
            expect(name, given, shape)
    functions = list(
        _activations(activations or [*defaults] * len(directions), activation_alpha, activation_beta)
    )
    results = []
    for number, backwards in enumerate(directions):
        input_bias, state_bias = (
            views.narrow(at_step(bias, number), 0, n * gates * hidden, gates * hidden) for n in (0, 1)
        )
        projected = matmul(x, views.transpose(at_step(w, number), (1, 0)), context.target)
        inputs = elementwise(Expr.__add__, projected, input_bias)
        own = functions[number * len(defaults) :]
        cell = _Cell(
            at_step(r, number),
            state_bias,
            peepholes and at_step(peepholes, number),
            own,
            clip,
            context.target,
        )
        results.append(
            _run(cell, advance, inputs, [at_step(state, number) for state in states], lengths, backwards)
        )
    return [_join_directions(parts, layout, x.dtype) for parts in zip(*results, strict=True)]


def _join_directions(parts: Sequence[Tensor], layout: int, dtype: DType) -> Tensor:
    """The directions go on an axis before the batch; with `layout`, the batch then goes first."""
    *time, batch, hidden = parts[0].shape
    joined = views.concatenate([views.reshape(part, (*time, 1, batch, hidden)) for part in parts], len(time))
    batch_first = (joined.rank - 2, *range(joined.rank - 2), joined.rank - 1)
    return convert(views.transpose(joined, batch_first) if layout else joined, dtype)


@operator("RNN", attributes_of=_layer)
def rnn(*tensors: Tensor | None, **attributes: Any) -> list[Tensor]:
    def advance(cell: _Cell, x: Tensor, states: Sequence[Tensor]) -> Callable[[Shape], Sequence[Expr]]:
        sums = cell.recur(states[0], 0, 1)
        return lambda i: [cell.activate(0, x[i] + sums[i])]

    return _layer(advance, 1, ["Tanh"], tensors, **attributes)


@operator("GRU", attributes_of=_layer)
def gru(*tensors: Tensor | None, linear_before_reset: int = 0, **attributes: Any) -> list[Tensor]:
    def advance(cell: _Cell, x: Tensor, states: Sequence[Tensor]) -> Callable[[Shape], Sequence[Expr]]:
        (state,) = states
        sums = cell.recur(state, 0, 3 if linear_before_reset else 2)

        def gate_value(number: int, i: Shape) -> Expr:
            return cell.activate(0, cell.gate(x, number, i) + cell.gate(sums, number, i))

        if linear_before_reset:
            recurrent_term: Tensor = view(state.shape, lambda i: gate_value(1, i) * cell.gate(sums, 2, i))
        else:
            recurrent_term = cell.recur(compute(state.shape, lambda i: gate_value(1, i) * state[i]), 2, 1)

        def element(i: Shape) -> list[Expr]:
            candidate = cell.activate(1, cell.gate(x, 2, i) + recurrent_term[i])
            return [(1 - gate_value(0, i)) * candidate + gate_value(0, i) * state[i]]

        return element

    return _layer(advance, 3, ["Sigmoid", "Tanh"], tensors, **attributes)


@operator("LSTM", attributes_of=_layer)
def lstm(*tensors: Tensor | None, input_forget: int = 0, **attributes: Any) -> list[Tensor]:
    def advance(cell: _Cell, x: Tensor, states: Sequence[Tensor]) -> Callable[[Shape], Sequence[Expr]]:
        sums = elementwise(Expr.__add__, cell.recur(states[0], 0, 4), x)

        def gate_value(number: int, i: Shape, cell_state: Expr) -> Expr:
            peephole = cell.gate(cell.peepholes, number, i[1:]) * cell_state if cell.peepholes else 0
            return cell.activate(0, cell.gate(sums, number, i) + peephole)

        def element(i: Shape) -> list[Expr]:
            cell_state = states[1][i]
            input_gate = gate_value(0, i, cell_state)
            forget_gate = 1 - input_gate if input_forget else gate_value(2, i, cell_state)
            cell_state = forget_gate * cell_state + input_gate * cell.activate(1, cell.gate(sums, 3, i))
            return [gate_value(1, i, cell_state) * cell.activations[2](cell_state), cell_state]

        return element

    return _layer(advance, 4, ["Sigmoid", "Tanh", "Tanh"], tensors, **attributes)
