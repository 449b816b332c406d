"""Small networks that show a device's rates, and which tile family suits it. They run in a worker.

The device's speed is unknown, so each starts tiny and grows only while its runs are short. That bounds the
whole on a slow device, and keeps every launch far below a display's watchdog.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

import numpy as np

from clinfer.errors import DeviceError, UnsupportedError
from clinfer.tensor_info import Array, TensorInfo
from clinfer_server.backends.opencl.device.device_context import DeviceContext
from clinfer_server.backends.opencl.execution.executable import OpenCLExecutable
from clinfer_server.backends.opencl.execution.isolation import report
from clinfer_server.backends.opencl.execution.target_check import check_answers
from clinfer_server.backends.opencl.targets.base import DeviceTarget, TargetError
from clinfer_server.backends.opencl.targets.known_answers import KnownAnswerLayer, KnownAnswerTest, noise
from clinfer_server.backends.opencl.tuning.families import LEAST_ROUNDS, by_family, quickest
from clinfer_server.backends.opencl.tuning.trials import run
from clinfer_server.backends.worker.compile_pool import CompilePool

_MATMULS = ((4096, 512, 512), (4096, 96, 192), (64, 1024, 256))
"""Rows, K and columns: a large layer, a pointwise convolution, and a layer with few rows and a long K."""
_COPY = 8192, 1024
_CHAIN = 33
"""Kernels in the network that shows the cost of a launch."""
_FEWEST_ROWS, _GROWTH = 4, 4
_SHORT_RUN_SECONDS = 0.015
_MOST_ROUNDS, _ROUNDS_SECONDS = 15, 0.5


class _Sample(NamedTuple):
    device_seconds: float
    host_seconds: float


class _Network:
    """Its kernels are tiled for the test's input, and run on as many of that input's rows as are asked."""

    def __init__(self, context: DeviceContext, workers: CompilePool, test: KnownAnswerTest) -> None:
        self._test, self.most_rows = test, len(test.x)
        graph = replace(
            test.graph, tensors={"x0": TensorInfo("x0", test.x.dtype, ("rows", *test.x.shape[1:]))}
        )
        self._executable = OpenCLExecutable(context, graph, test.target, workers)
        self._executable.plan([test.x])

    def time(self, rows: int) -> _Sample:
        inputs = [self._test.x[:rows]]
        plan, started = self._executable.plan(inputs), perf_counter()
        _, nanoseconds = run(plan, inputs, timed=True)
        return _Sample(sum(nanoseconds) / 1e9, perf_counter() - started)

    def check(self, rows: int) -> None:
        test = replace(self._test, x=self._test.x[:rows])
        check_answers(test, self._executable.plan([test.x]))


def measure(target: DeviceTarget, wrong_answers: Mapping[str, str], context: DeviceContext) -> None:
    """Reports each result as soon as it is known. Families with `wrong_answers` so far are left out."""
    with closing(CompilePool([__name__])) as workers:

        def network(test: KnownAnswerTest) -> _Network:
            return _Network(context, workers, test)

        _measure_matmuls(target, dict(wrong_answers), network)
        _measure_memory_and_launches(target, network)


def growing_rows(most: int, seconds_for: Callable[[int], float]) -> int:
    """The rows at which a run stops being short. None is tried unless a fraction of it was short."""
    rows = min(most, _FEWEST_ROWS)
    # The first run of a size may also compile, or allocate.
    while rows < most and any(seconds_for(rows) < _SHORT_RUN_SECONDS for _ in range(2)):
        rows = min(most, rows * _GROWTH)
    return rows


def _measure_matmuls(
    target: DeviceTarget, wrong_answers: dict[str, str], network: Callable[[KnownAnswerTest], _Network]
) -> None:
    report(step="timing matmuls")
    candidates = {name: each for name, each in by_family(target).items() if name not in wrong_answers}
    networks: dict[str, list[_Network]] = {}
    rows = [most for most, _, _ in _MATMULS]
    faults: dict[str, str] = {}
    for name, each in candidates.items():
        try:
            with ThreadPoolExecutor(len(_MATMULS)) as threads:  # they only wait for the compilers
                built = list(threads.map(network, _matmul_tests(each)))
            own_rows = [_rows_for(matmul) for matmul in built]
            for matmul, count in zip(built, own_rows, strict=True):
                matmul.check(count)
        except (DeviceError, UnsupportedError) as error:
            (wrong_answers if isinstance(error, TargetError) else faults)[name] = str(error)
            report(wrong_answers=wrong_answers, faults=faults)
        else:
            networks[name], rows = built, list(map(min, rows, own_rows))
            report(family=next(iter(networks)))
    if not networks:
        raise (DeviceError if faults else TargetError)(next(iter((faults or wrong_answers).values())))

    timed = [
        (matmul, count) for built in networks.values() for matmul, count in zip(built, rows, strict=True)
    ]
    seconds = _rounds(timed)[..., 0].T.reshape(len(networks), len(_MATMULS), -1)
    operations = np.array([2 * count * k * n for count, (_, k, n) in zip(rows, _MATMULS, strict=True)])
    flops = dict(zip(networks, (operations / np.median(seconds, axis=2)).tolist(), strict=True))
    family = quickest(dict(zip(networks, np.exp(np.log(seconds).mean(axis=1)), strict=True)))
    shapes = [f"{count}x{k}x{n}" for count, (_, k, n) in zip(rows, _MATMULS, strict=True)]
    by_shape = {name: dict(zip(shapes, own, strict=True)) for name, own in flops.items()}
    report(family=family, matmul_flops=by_shape, flops=max(flops[family]))


def _matmul_tests(target: DeviceTarget) -> Iterator[KnownAnswerTest]:
    tolerance = 2e-2 if target.options.precision == "fp16" else 1e-3
    for rows, k, columns in _MATMULS:
        layers = [KnownAnswerLayer("MatMul", (noise(k, columns),))]
        yield KnownAnswerTest(f"a matmul by {k}x{columns}", target, noise(rows, k), layers, tolerance)


def _measure_memory_and_launches(
    target: DeviceTarget, network: Callable[[KnownAnswerTest], _Network]
) -> None:
    report(step="timing memory and launches")
    unfused = replace(target, options=replace(target.options, fusion=False, persistent_kernels=False))
    x, relu = noise(*_COPY), KnownAnswerLayer("Relu")
    copy = network(KnownAnswerTest("a copy", target, x, [relu], 1e-2))
    chain = network(KnownAnswerTest("a chain", unfused, x[:_FEWEST_ROWS], [relu] * _CHAIN, 1e-2))
    rows = _rows_for(copy)
    copy.check(rows)
    medians = np.median(_rounds([(copy, rows), (copy, _FEWEST_ROWS), (chain, _FEWEST_ROWS)]), axis=0)
    large, one, many = (_Sample(*each) for each in medians.tolist())
    kernel_seconds = many.device_seconds / _CHAIN
    report(
        memory_bytes=2 * x[:rows].nbytes / large.device_seconds,
        kernel_seconds=kernel_seconds,
        launch_seconds=max(kernel_seconds, (many.host_seconds - one.host_seconds) / (_CHAIN - 1)),
    )


def _rows_for(network: _Network) -> int:
    """By the host's clock, which a driver cannot get wrong."""
    return growing_rows(network.most_rows, lambda rows: network.time(rows).host_seconds)


def _rounds(timed: Sequence[tuple[_Network, int]]) -> Array:
    """Samples by round and network. They take turns, so that other work and the clock rate affect all."""
    samples: list[list[_Sample]] = []
    deadline = perf_counter() + _ROUNDS_SECONDS
    while len(samples) < LEAST_ROUNDS or (len(samples) < _MOST_ROUNDS and perf_counter() < deadline):
        samples.append([network.time(rows) for network, rows in timed])
    if not all(0 < device < 2 * host for device, host in np.median(samples, axis=0)):
        raise DeviceError("the driver gives no usable times for kernels")
    return np.maximum(samples, 1e-9)
