"""Many callers at once, through clinfer and through Triton's Python backend, in one run.

python -m benchmarks.traffic --triton ENVIRONMENT               # an NVIDIA GPU, beside PyTorch's CUDA graphs
python -m benchmarks.traffic --triton ENVIRONMENT minilm.onnx   # a CPU, beside ONNX Runtime
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations, product
from pathlib import Path
from statistics import median

import numpy as np
import psutil

from benchmarks import traffic_cases, traffic_clients, traffic_servers
from benchmarks.comparison import TOLERANCES, distance, take_turns
from benchmarks.inputs import add_value_option
from benchmarks.traffic_cases import MAX_BATCH
from benchmarks.traffic_servers import OURS, PEER
from clinfer_server.cli.load_generator import LoadGenerator, summarise

COLUMNS = "case|in flight|server|requests/s|rounds|p50 ms|p99 ms|against Triton|of the device|batch|error"
READY_BATCH = "ready-batch"
STARTED = time.monotonic()


@dataclass
class Rounds:
    """One contender's results in one case. `reports` is by network, and under "" for all of them."""

    reports: dict = field(default_factory=lambda: defaultdict(list))
    errors: list = field(default_factory=list)
    batch_counts: np.ndarray = field(default_factory=lambda: np.zeros(2))

    def median(self, network, figure):
        return median(getattr(report, figure) for report in self.reports[network])


class Benchmark:
    """A contender that fails in a case is left out of that case, and the others go on."""

    def __init__(self, stack, folder, contenders, options):
        self.folder, self.contenders, self.options = folder, contenders, options
        self.generators = {count: stack.enter_context(LoadGenerator(count)) for count in options.in_flight}
        self.manager = stack.enter_context(multiprocessing.get_context("spawn").Manager())
        self.failures = {}

    def answers_path(self, contender, network):
        return self.folder / f"{list(self.contenders).index(contender.name)}-{network.name}.pickle"

    def take_lone_answers(self, network):
        """Every answer under load is compared with the same server's answer to that request alone."""
        outputs = [[tensor.name for tensor in network.peer.outputs]] * len(network.requests)
        answers = {}
        for name, contender in self.contenders.items():
            try:
                with contender.inline(network.name, network.requests, outputs) as calls:
                    answers[name] = [call() for call in calls]
            except Exception as error:
                self.failures[f"{name}, {network.name} alone"] = error
            else:
                traffic_clients.save(self.answers_path(contender, network), network.requests, answers[name])
        first = next(iter(answers.values()), [])
        differ = np.max([0, *(error for own in answers.values() for error in map(distance, own, first))])
        print(
            f"{network.name}, alone: servers differ by {differ:.0e}, requests by {closest(first):.0e} or more"
        )
        if not differ < TOLERANCES[self.options.precision]:
            self.failures[network.name] = "the servers' lone answers differ"

    def entrants(self, case):
        """clinfer's own client is an extra only where tritonclient calls one network."""
        return [
            c for c in self.contenders.values() if c.shared or (not case.shared and len(case.networks) == 1)
        ]

    def turn(self, case, count, contender, rounds):
        """Times the contender once, and adds the result to `rounds`."""
        if (title := f"{contender.name}, {case.title}, {count} in flight") in self.failures:
            return
        connect, errors = contender.shared if case.shared else contender.inline, self.manager.list()
        networks = [case.networks[index % len(case.networks)] for index in range(count)]
        caller = partial(traffic_clients.checked, connect, case.shared, errors)
        callers = [
            partial(caller, n.name, self.answers_path(contender, n), i) for i, n in enumerate(networks)
        ]
        try:
            before = contender.batch_counts()
            timings = self.generators[count].run(callers, self.options.seconds)
            rounds.batch_counts += np.subtract(contender.batch_counts(), before)
        except Exception as error:
            self.failures[title] = error
            return
        rounds.errors += list(errors)
        if contender.server and not np.max(rounds.errors) < TOLERANCES[self.options.precision]:
            self.failures[f"{title}, answers"] = f"{np.max(rounds.errors):.0e} from the lone ones"
        rounds.reports[""].append(summarise(timings))
        for first, network in enumerate(case.networks[:count] if len(case.networks) > 1 else ()):
            rounds.reports[network.name].append(summarise(timings[first :: len(case.networks)]))

    def warm_up(self, case):
        for count, contender in product(self.options.in_flight, self.entrants(case)):
            self.turn(case, count, contender, Rounds())

    def settle(self, cases):
        """Keep calling clinfer for as long as that makes it compile. Triton has captured its graphs."""
        end = time.monotonic() + self.options.settle
        servers = [each for each in self.contenders.values() if each.server and each.shared]
        while time.monotonic() < end and any(c.server.metric("clinfer_specialising") for c in servers):
            for case, count, contender in product(cases, self.options.in_flight, servers):
                self.turn(case, count, contender, Rounds())

    def compare(self, case, count):
        """The contenders take turns, so that drift affects all alike."""
        results, device_rates = {contender.name: Rounds() for contender in self.entrants(case)}, []
        for _ in range(self.options.rounds):
            for contender in self.entrants(case):
                wait_for_idle(self.options.seconds)
                self.turn(case, count, contender, results[contender.name])
            if case.shared:
                device_rates.append(self.device_rate(case.networks[0]))
        if device_rates:
            print_row(case.title, 1, f"one ready batch of {MAX_BATCH}", f"{max(device_rates):,.0f}")
        self.report(case, count, results, max(device_rates, default=None))

    def load_ready_batch(self, network):
        """A copy of the network, with kernels for exactly one full batch."""
        shapes = {name: x.shape for name, x in joined(network.requests).items()}
        with self.contenders[OURS].server.connect() as client:
            client.load_network(network.path, name=READY_BATCH, shapes=[shapes])

    def device_rate(self, network):
        """Rows a second when one caller sends full batches through shared memory."""
        ours = self.contenders[OURS]
        with ours.server.connect() as client:
            binding = traffic_clients.bound(client.network(READY_BATCH), joined(network.requests))
            (milliseconds,) = take_turns({OURS: binding.run}, 1, self.options.seconds / 4).values()
        _, answers = traffic_clients.load(self.answers_path(ours, network))
        if not distance(binding.outputs, joined(answers)) < TOLERANCES[self.options.precision]:
            self.failures[READY_BATCH] = "its rows differ from the lone answers"
        return MAX_BATCH / milliseconds * 1e3

    def report(self, case, count, results, device_rate):
        peer = results.get(PEER, Rounds())
        for network, (name, own) in product(["", *(n.name for n in case.networks)], results.items()):
            if network not in own.reports:
                continue
            rates = [report.requests_per_second for report in own.reports[network]]
            rate, error, (requests, runs) = median(rates), np.max(own.errors), own.batch_counts
            cells = [f"{case.title}: {network}" if network else case.title, count, name]
            cells += [f"{rate:,.0f}", f"{min(rates):,.0f} to {max(rates):,.0f}"]
            cells += [f"{own.median(network, figure):.2f}" for figure in ("p50_ms", "p99_ms")]
            cells += [f"{rate / peer.median(network, 'requests_per_second'):.2f}x" if peer.reports else ""]
            if not network:
                cells += [f"{rate / device_rate:.0%}" if device_rate else ""]
                cells += [f"{requests / runs:.1f}" if runs else ""]
                cells += [f"{error:.0e}" + ("" if error < TOLERANCES[self.options.precision] else " WRONG")]
            print_row(*cells)


def closest(answers):
    """The least distance between two answers, which is what a check must see if a server mixes them up."""
    pairs = ((a, b) for a, b in combinations(answers, 2) if all(a[name].shape == b[name].shape for name in a))
    return min((distance(*pair) for pair in pairs), default=np.inf)


def joined(requests):
    return {name: np.concatenate([request[name] for request in requests]) for name in requests[0]}


def print_row(*cells):
    padding = [""] * (len(COLUMNS.split("|")) - len(cells))
    print(f"| {' | '.join(map(str, [*cells, *padding]))} |", flush=True)


def note(text):
    print(f"{time.monotonic() - STARTED:.0f} s: {text}", file=sys.stderr, flush=True)


def wait_for_idle(seconds):
    """Whether the machine fell idle. A server that is still compiling would slow the next contender."""
    end = time.monotonic() + seconds
    while psutil.cpu_percent(0.1) * psutil.cpu_count() > 50:
        if time.monotonic() > end:
            return False
    return True


def parse_options():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("files", nargs="*", type=Path, help="ONNX files to time on a CPU, in place of the GPU's cases")
    add("--triton", required=True, type=Path, help="the environment that holds Triton")
    add("--also", action="append", default=[], metavar="'TREE [OPTION ...]'", help="another clinfer to time")
    add("--in-flight", nargs="+", type=int, help="numbers of client processes: 12 and 64, or 8 for files")
    add("--seconds", type=float, help="for each contender in each round: 1, or 3 for files")
    add("--rounds", type=int, default=3)
    add(
        "--settle",
        type=float,
        default=40,
        help="the most seconds of further warm-up while clinfer compiles, and of waiting after it",
    )
    add("--shape", nargs="+", default=[], metavar="INPUT=1x8-256", help="for files, as in clinfer bench")
    add_value_option(parser)
    add("--cases", nargs="+", choices=["images", "texts", "four", "shared"], help="of the GPU")
    add("--images", nargs=2, default=["resnet34", "mobilenet_v2"], metavar="NAME", help="from gpu_models.py")
    add("--texts", nargs=2, default=["bert_base", "bert_small"], metavar="NAME", help="from gpu_models.py")
    add("--exports", type=Path, help="a folder that keeps the exported networks for another run")
    options = parser.parse_args()
    options.precision = "fp32" if options.files else "fp16"
    options.in_flight = options.in_flight or ([8] if options.files else [12, 64])
    options.seconds = options.seconds or (3 if options.files else 1)
    return options


def choose_cases(options, folder):
    if options.files:
        return [traffic_cases.file_case(path, options.shape, dict(options.value)) for path in options.files]
    cases = traffic_cases.gpu_cases(options.exports or folder, options.images, options.texts)
    return [cases[name] for name in options.cases or cases]


def main():
    options = parse_options()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cases = choose_cases(options, folder)
        networks = list({network.name: network for case in cases for network in case.networks}.values())
        contenders, failures = traffic_servers.start_all(
            stack, networks, options.triton, folder, options.precision, options.also
        )
        for name, error in failures.items():
            note(f"{name} did not start: {error}")
        if OURS not in contenders:
            sys.exit(1)
        note("the servers are ready")

        benchmark = Benchmark(stack, folder, contenders, options)
        for network in networks:
            benchmark.take_lone_answers(network)
        for case in cases:
            if case.shared:
                benchmark.load_ready_batch(case.networks[0])
            benchmark.warm_up(case)
        benchmark.settle(cases)
        note("warm, and idle" if wait_for_idle(options.settle) else "warm, but the machine is still busy")

        print_row(*COLUMNS.split("|"))
        print_row(*["---"] * len(COLUMNS.split("|")))
        for case, count in product(cases, options.in_flight):
            benchmark.compare(case, count)
        for what, error in benchmark.failures.items():
            note(f"{what} failed: {error}")
        if benchmark.failures:
            note(f"clinfer's log ends:\n{contenders[OURS].server.log[-2000:]}")
        note("done")
    sys.exit(bool(failures or benchmark.failures))


if __name__ == "__main__":
    main()
