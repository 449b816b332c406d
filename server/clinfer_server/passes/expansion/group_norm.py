"""The group normalisations of diffusion models, with a residual before and a SiLU after."""

from clinfer_server.passes.expansion.builder import Builder
from clinfer_server.passes.expansion.channels_last import channels_first, channels_to_end
from clinfer_server.passes.expansion.normalisation import standardised
from clinfer_server.passes.expansion.table import expansion

_RANK = 4


@expansion("com.microsoft.GroupNorm com.microsoft.SkipGroupNorm")
def group_norm(
    out: Builder,
    x: str,
    scale: str,
    shift: str,
    skip: str = "",
    bias: str = "",
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> tuple[str, ...] | None:
    channels = out.fixed_size(scale, 0)
    if activation not in (0, 1) or channels % groups or bool(skip) != (out.node.op == "SkipGroupNorm"):
        return None

    def inward(given: str) -> str:
        return out.widened(given if channels_last else channels_to_end(out, given, _RANK))

    def outward(result: str) -> str:
        return out.narrowed(result if channels_last else channels_first(out, result, _RANK), x)

    if skip:
        skip = out.reshape(out.widened(skip), 0, 1, 1, channels) if out.rank(skip) == 2 else inward(skip)
    total = out.add(inward(x), out.widened(bias), skip)
    grouped = out.reshape(total, 0, 0, 0, groups, channels // groups)
    standard, _, _ = standardised(out, grouped, [1, 2, 4], epsilon, out.working_type(x))
    y = out.add(
        out.emit("Mul", out.reshape(standard, 0, 0, 0, channels), out.widened(scale)), out.widened(shift)
    )
    return outward(out.emit("Mul", y, out.emit("Sigmoid", y)) if activation else y), skip and outward(total)
