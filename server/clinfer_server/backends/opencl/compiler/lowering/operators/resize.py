"""Resize and Upsample: separable resampling, one axis after another, fused into one kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from clinfer.tensor_info import DType
from clinfer_server.backends.opencl.compiler.ir import expr as ex
from clinfer_server.backends.opencl.compiler.ir import host, views
from clinfer_server.backends.opencl.compiler.ir import index as ix
from clinfer_server.backends.opencl.compiler.ir.derived import depends_on_request, derive
from clinfer_server.backends.opencl.compiler.ir.expr import Expr
from clinfer_server.backends.opencl.compiler.ir.host import InputOrAttribute
from clinfer_server.backends.opencl.compiler.ir.index import Shape, Size
from clinfer_server.backends.opencl.compiler.ir.reductions import reduction
from clinfer_server.backends.opencl.compiler.ir.tensor import Constant, Input, Map, Refusal, Tensor, view
from clinfer_server.backends.opencl.compiler.ir.views import axis_of, replaced
from clinfer_server.backends.opencl.compiler.lowering.operators.elementwise import (
    absolute,
    ceil,
    floor,
    real,
    saturated,
)
from clinfer_server.backends.opencl.compiler.lowering.operators.padding import pixel
from clinfer_server.backends.opencl.compiler.lowering.operators.table import NodeContext, chosen, operator
from clinfer_server.backends.opencl.compiler.lowering.operators.wide_integers import excess_over, moved
from clinfer_server.backends.opencl.compiler.target import Target

_MAX_EXACT_DENOMINATOR = 64
_TIE = 1e-6
"""A coordinate this near to halfway would be halfway, but for the rounding of its scale."""
_SLACK = 2.0**-49
"""The relative error of a coordinate in float64."""
_MAX_RECOMPUTED_STEPS = 4
"""Enough to cast a frame, scale it, and normalise it by a mean and a deviation."""
_MAX_TILED_CHANNELS = 4

_rint = partial(ex.apply, "rint")


@dataclass(frozen=True)
class _ResizedAxis:
    """One axis going from `size` to `length`. `start` and `end` crop it, as fractions."""

    axis: int
    size: Size
    length: Size
    scale: Expr
    start: Expr
    end: Expr

    @property
    def whole_factor(self) -> int | None:
        factor = self.scale.value
        return int(factor) if factor is not None and factor.is_integer() else None

    @property
    def is_identity(self) -> Expr:
        """Whether the axis stays as it is. If that depends on open sizes or values, the kernel tests it."""
        return ex.equal(self.scale, 1) & ex.equal(self.start, 0) & ex.equal(self.end, 1)

    def real(self, size: Size) -> Expr:
        return ex.number(size, self.scale.dtype)

    def half_pixel(self, place: Expr) -> Expr:
        return (place + 0.5) / self.scale - 0.5

    def symmetric(self, place: Expr) -> Expr:
        return (self.real(self.size) - self.real(self.length) / self.scale) / 2 + self.half_pixel(place)

    def corners(self, place: Expr) -> Expr:
        return place * self.real(self.size - 1) / ex.maximum(self.real(self.length - 1), 1)

    def cropped(self, place: Expr) -> Expr:
        last = self.real(self.size - 1)
        coordinate = self.start * last + self.corners(place * (self.end - self.start))
        return ex.where(self.real(self.length) > 1, coordinate, (self.start + self.end) * 0.5 * last)


_Coordinate = Callable[[_ResizedAxis, Expr], Expr]

_COORDINATES: dict[str, _Coordinate] = {
    "half_pixel": _ResizedAxis.half_pixel,
    "half_pixel_symmetric": _ResizedAxis.symmetric,
    "pytorch_half_pixel": lambda s, place: ex.where(s.real(s.length) > 1, s.half_pixel(place), 0),
    "align_corners": _ResizedAxis.corners,
    "asymmetric": lambda s, place: place / s.scale,
    "tf_half_pixel_for_nn": lambda s, place: (place + 0.5) / s.scale,
    "tf_crop_and_resize": _ResizedAxis.cropped,
}

_ROUNDINGS: dict[str, Callable[[Expr], Expr]] = {
    "round_prefer_floor": lambda x: ex.where(x - floor(x) <= 0.5 + _TIE, floor(x), floor(x) + 1),
    "round_prefer_ceil": lambda x: ex.where(x - floor(x) < 0.5 - _TIE, floor(x), floor(x) + 1),
    "floor": floor,
    "ceil": ceil,
}


def linear_weight(distance: Expr) -> Expr:
    return ex.maximum(1 - absolute(distance), 0)


def cubic_weight(distance: Expr, a: float = -0.75) -> Expr:
    d = absolute(distance)
    far = ex.where(d < 2, (((d - 5) * d + 8) * d - 4) * a, 0)
    return ex.where(d <= 1, (d * (a + 2) - (a + 3)) * d * d + 1, far)


def _nearest(x: Tensor, resized: _ResizedAxis, source: Callable[[Size], Size]) -> Tensor:
    axis = resized.axis
    return view(
        replaced(x.shape, axis, resized.length), lambda i: x[replaced(i, axis, source(i[axis]))], x.dtype
    )


def _repeats(resized: _ResizedAxis, transformation: str, rounding: str) -> int | None:
    """How many times each element is repeated, if that is all that happens."""
    is_centred = "half_pixel" in transformation and "tf" not in transformation and "round" in rounding
    is_floored = transformation in ("asymmetric", "tf_half_pixel_for_nn") and rounding == "floor"
    return resized.whole_factor if is_centred or is_floored else None


def _interpolated(
    shape: Shape,
    sample: Callable[[Shape, Shape], Expr],
    resized: _ResizedAxis,
    coordinate: _Coordinate,
    weight: Callable[[Expr], Expr],
    radius: int,
    *,
    antialias: bool,
    exclude_outside: bool,
) -> Tensor:
    """`sample` gives the value that an element of the result takes from an index of the input."""
    axis = resized.axis
    narrowing = ex.minimum(resized.scale, 1) if antialias else resized.real(1)
    reach = ix.extent(_whole(ceil(radius / narrowing)))

    def source(place: Size, tap: Size) -> Expr:
        return floor(coordinate(resized, resized.real(place))) + resized.real(tap + 1 - reach)

    def share(place: Size, tap: Size) -> Expr:
        at = source(place, tap)
        inside = (at >= 0) & (at < resized.real(resized.size)) if exclude_outside else ex.TRUE
        return ex.where(inside, weight((at - coordinate(resized, resized.real(place))) * narrowing), 0)

    def term(i: Shape, tap: Size) -> Expr:
        position = pixel(source(i[axis], tap), resized.size)
        value = sample(i, replaced(i, axis, position)) * share(i[axis], tap)
        # A weight of 0 would still let a NaN from another row or channel through.
        return ex.where(resized.is_identity & ~ex.equal(ex.number(tap + 1 - reach), 0), 0, value)

    if reach == radius and not exclude_outside:
        return view(shape, lambda i: reduce(Expr.__add__, (term(i, tap) for tap in range(2 * radius))))
    shares = reduction("sum", [resized.length], [2 * reach], lambda i, tap: share(*i, *tap))
    sums = reduction("sum", shape, [2 * reach], lambda i, tap: term(i, *tap))
    return view(shape, lambda i: sums[i] / shares[(i[axis],)])


def _read_as(dtype: DType, x: Tensor, _: Shape, source: Shape) -> Expr:
    return ex.cast(x[source], dtype)


def _whole(value: Expr) -> Size:
    return host.size_of(ex.cast(value, ex.INT64 if depends_on_request(value) else ex.INT32))


def _scaled(size: Size, scale: Expr) -> Size:
    """Halves and doubles stay in the index algebra, where `2 * n // 2` is known to be `n`."""
    if depends_on_request(scale):
        return derive(_scaled_by_request, size, scale)
    if scale.value is not None:
        if not 0 < scale.value < 2**31:
            raise ValueError(f"a scale must be above 0 and below 2**31, not {scale.value}")
        numerator, denominator = float(scale.value).as_integer_ratio()
        if denominator <= _MAX_EXACT_DENOMINATOR:
            return size * numerator // denominator
    return _whole(floor(real(size) * scale))


def _scaled_by_request(size: int, scale: float) -> int:
    return int(_scaled(size, ex.literal(scale, ex.FLOAT32)))


def _lengths_and_scales(
    sizes: Shape, scales: InputOrAttribute | None, lengths: Tensor | None, policy: str, dtype: DType
) -> tuple[list[Size], list[Expr]]:
    """The new length and the scale of each axis, from whichever of the two is given."""
    given = host.sizes(lengths) if lengths else []
    ratios = [] if given or scales is None else host.reals(scales)
    if len(given or ratios) != len(sizes):
        raise ValueError(f"{len(sizes)} axes need as many scales or sizes, not {len(given or ratios)}")
    if ratios:
        return list(map(_scaled, sizes, ratios)), [ex.cast(ratio, dtype) for ratio in ratios]
    if any(new < 0 or (size == 0 and new > 0) for size, new in zip(sizes, given, strict=True)):
        raise ValueError(f"cannot resize {views.describe(sizes)} to {views.describe(given)}")
    ratios = [_ratio(ix.extent(new), size, dtype) for size, new in zip(sizes, given, strict=True)]
    choices = {"stretch": None, "not_larger": ex.minimum, "not_smaller": ex.maximum}
    if pick := chosen("keep_aspect_ratio_policy", policy, choices):
        scale = reduce(pick, ratios)
        fitted = [_whole(floor(real(size) * ex.cast(scale, ex.FLOAT32) + 0.5)) for size in sizes]
        return fitted, [scale] * len(sizes)
    return given, ratios


def _ratio(length: Size, size: Size, dtype: DType) -> Expr:
    factor = ix.evaluate(length) // ix.evaluate(size) if size != 0 else 1
    if length == size * factor:
        return ex.number(factor, dtype)
    # A device's division may be inexact, even of equal numbers.
    is_unchanged = ex.equal(ex.number(length), ex.number(size))
    return ex.where(is_unchanged, 1, ex.number(length, dtype) / ex.number(size, dtype))


def _interpolation_type(dtype: DType, target: Target) -> DType:
    """The type of the coordinates, the weights and the sums."""
    if dtype == ex.BOOL:
        raise Refusal("there is no OpenCL kernel that interpolates booleans")
    if np.can_cast(dtype, ex.FLOAT32):
        return ex.FLOAT32
    if not target.hardware.has_float64:
        raise Refusal(f"the device has no float64 arithmetic to interpolate {dtype} in")
    return ex.FLOAT64


def _recomputed(load: Expr, steps: int = _MAX_RECOMPUTED_STEPS) -> Expr:
    """The element's definition, if that is a few single operations on one element of a graph's input.

    A camera's frame is then converted only where it is sampled, and is never stored as floats.
    """
    source = load.tensor
    if not (steps and type(source) is Map and source.dtype == ex.FLOAT32) or source.is_anchor:
        return load
    if source.operations > 1 or len(_variable_loads(source.expr)) != 1:
        return load
    value = ex.rewrite(
        ex.masked(load.mask, source.at(load.index)), loads=partial(_recomputed, steps=steps - 1)
    )
    return value if all(isinstance(each.tensor, Input) for each in _variable_loads(value)) else load


def _variable_loads(expr: Expr) -> list[Expr]:
    return [load for load in ex.loads_in(expr) if not isinstance(load.tensor, Constant)]


def _with_tiled_channels(y: Map, resized_axes: Sequence[_ResizedAxis]) -> Map:
    """A pixel's few channels share its coordinates and weights, and vectors then run along a row."""
    moving = {resized.axis for resized in resized_axes}
    for axis in [axis for axis in y.order if axis not in moving and y.shape[axis] != 1][-1:]:
        if moving and isinstance(channels := y.shape[axis], int) and channels <= _MAX_TILED_CHANNELS:
            y.tile = {axis: channels}
    return y


@operator("Resize", "Upsample")
def resize(
    x: Tensor,
    roi: Tensor | None = None,
    scales: InputOrAttribute | None = None,
    sizes: Tensor | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: str = "stretch",
    antialias: int = 0,
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    context: NodeContext,
) -> Tensor:
    transformation = coordinate_transformation_mode
    if context.opset < 11:
        scales, transformation, nearest_mode = roi or scales, "asymmetric", "floor"
    transform = chosen("coordinate_transformation_mode", transformation, _COORDINATES)
    rounding = chosen("nearest_mode", nearest_mode, _ROUNDINGS)
    filters: dict[str, tuple[Callable[[Expr], Expr], int]] = {
        "linear": (linear_weight, 1),
        "cubic": (partial(cubic_weight, a=cubic_coeff_a), 2),
    }
    smoothing = chosen("mode", mode, {"nearest": None, **filters})
    dtype = _interpolation_type(x.dtype, context.target) if smoothing else ex.FLOAT32
    crops = transformation == "tf_crop_and_resize"
    positions = range(x.rank) if axes is None else [axis_of(axis, x.rank) for axis in axes]
    old = tuple(x.shape[axis] for axis in positions)
    box = host.reals(roi) if crops and roi and roi.size != 0 else [real(0)] * len(old) + [real(1)] * len(old)
    box = [ex.cast(side, dtype) for side in box]
    new = _lengths_and_scales(old, scales, sizes, keep_aspect_ratio_policy, dtype)
    resized_axes = [
        _ResizedAxis(*each)
        for each in zip(positions, old, *new, box[: len(old)], box[len(old) :], strict=True)
    ]
    resized_axes = [resized for resized in resized_axes if not host.assume(resized.is_identity)]
    is_wide = bool(smoothing) and x.dtype.kind in "iu" and x.dtype.itemsize == 8

    def coordinate(resized: _ResizedAxis, place: Expr) -> Expr:
        at = ex.where(resized.is_identity, place, transform(resized, place))
        # A scale's rounding must not mix in a neighbour that may differ by 2**64.
        return ex.where(absolute(at - _rint(at)) <= _SLACK * (at + 1), _rint(at), at) if is_wide else at

    def rounded(resized: _ResizedAxis, place: Size) -> Size:
        if repeats := _repeats(resized, transformation, nearest_mode):
            return place // repeats
        # Opset 10 leaves the rounding open, and ONNX Runtime rounds up when it shrinks.
        at = coordinate(resized, real(place))
        at = ex.where(resized.scale < 1, ceil(at), floor(at)) if context.opset < 11 else rounding(at)
        return pixel(at, resized.size)

    def interpolated(resized: _ResizedAxis, shape: Shape, sample: Callable[[Shape, Shape], Expr]) -> Tensor:
        assert smoothing
        return _interpolated(
            replaced(shape, resized.axis, resized.length),
            sample,
            resized,
            coordinate,
            *smoothing,
            antialias=bool(antialias),
            exclude_outside=bool(exclude_outside),
        )

    def closest(resized: _ResizedAxis, place: Size) -> Size:
        return pixel(_rint(coordinate(resized, resized.real(place))), resized.size)

    result: Tensor = view(x.shape, lambda i: ex.rewrite(x[i], loads=_recomputed), x.dtype) if smoothing else x
    excess = views.full(x.shape, 0, dtype)
    for resized in resized_axes:
        if is_wide:
            old_base, result = result, _nearest(result, resized, partial(closest, resized))
            excess = interpolated(resized, excess.shape, partial(excess_over, result, old_base, excess))
        elif smoothing:
            result = interpolated(resized, result.shape, partial(_read_as, dtype, result))
        else:
            result = _nearest(result, resized, partial(rounded, resized))
    if not smoothing and all(_repeats(resized, transformation, nearest_mode) for resized in resized_axes):
        return result

    def element(i: Shape) -> Expr:
        value = moved(result[i], excess[i]) if is_wide else result[i]
        filling = (
            saturated(ex.literal(extrapolation_value, dtype), x.dtype) if is_wide else extrapolation_value
        )
        for resized in resized_axes if crops else ():
            at = coordinate(resized, resized.real(i[resized.axis]))
            value = ex.where((at < 0) | (at > resized.real(resized.size - 1)), filling, value)
        return value if result.dtype == x.dtype or x.dtype.kind == "f" else saturated(value, x.dtype)

    return _with_tiled_channels(views.stored_like(view(result.shape, element, x.dtype), x), resized_axes)
