"""`python -m tests.soak [REQUESTS]`: checks every answer to 8 processes, while they are killed in turn and
networks are reloaded. It fails on a wrong answer, an error, or a server that keeps growing."""

import argparse
import itertools
import multiprocessing
import os
import sys
import time
from collections import Counter
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import grpc
import numpy as np
import psutil

import clinfer
from clinfer.v1 import runtime_pb2 as pb
from clinfer.v1.runtime_pb2_grpc import RuntimeStub
from clinfer_server.serving.oip import inference_pb2 as oip
from tests.servers import ServerProcess, wait_until

CLIENTS = 8
COLUMNS = 16
WEIGHTS = np.float32(np.arange(COLUMNS * COLUMNS).reshape(COLUMNS, COLUMNS) % 7 - 3)
NETWORKS = {"plain": {}, "batched": {"max_batch": 16}, "split": {"hints": {"shift": "cpu"}}}
BURST = 50
UPSET_SECONDS = 2
STALL_SECONDS = 120
GROWTH_ALLOWED = {"MB": 32, "descriptors": 16, "threads": 8, "mappings": 64}


def model(version):
    """Its second output tells which version answered. Values are whole numbers, so sums are exact."""
    graph = clinfer.Graph()
    x = graph.input("x", ("rows", COLUMNS))
    graph.output("y", graph.op("MatMul", x, WEIGHTS * version))
    graph.output("shifted", graph.add(x, version, name="shift"))
    return graph.to_onnx()


def check(x, outputs):
    version = outputs["shifted"][0, 0] - x[0, 0]
    right = np.array_equal(outputs["shifted"], x + version) and np.array_equal(
        outputs["y"], x @ WEIGHTS * version
    )
    assert right, f"wrong answer to {x}: {outputs}"
    assert version in (1, 2), version


class Caller:
    """Each way of calling takes a network's name and inputs, and yields the outputs for each."""

    def __init__(self, address, segment):
        self.local = clinfer.connect(address)
        self.stream = clinfer.connect(address, transport="grpc")
        channel = grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self.stub = RuntimeStub(channel)
        self.infer = channel.unary_unary(
            "/inference.GRPCInferenceService/ModelInfer",
            oip.ModelInferRequest.SerializeToString,
            oip.ModelInferResponse.FromString,
        )
        self.segment = segment

    def inline(self, client, name, inputs):
        network = client.network(name)
        return (network.run({"x": x}) for x in inputs)

    def imported(self, client, name, inputs):
        with client.network(name).bind({"x": inputs[0].shape}) as io:
            for x in inputs:
                io.inputs["x"][...] = x
                yield io.run()

    def unary(self, name, inputs):
        for x in inputs:
            yield self._enqueue(name, dtype=pb.DATA_TYPE_FLOAT32, shape=x.shape, data=x.tobytes())

    def named(self, name, inputs):
        self.segment.unlink(missing_ok=True)  # which frees what a killed client had imported
        self.segment.write_bytes(inputs[0].tobytes())
        tensor = pb.SharedTensor(
            name="x", dtype=pb.DATA_TYPE_FLOAT32, shape=inputs[0].shape, segment=self.segment.name
        )
        import_id = self.stub.ImportInputs(pb.ImportRequest(network=name, tensors=[tensor])).imports["x"].id
        with self.segment.open("r+b") as file:
            for x in inputs:
                os.pwrite(file.fileno(), x.tobytes(), 0)
                yield self._enqueue(name, import_id=import_id)
        self.stub.ClearImported(pb.ClearImportedRequest(ids=[import_id]))

    def open_inference(self, name, inputs):
        for x in inputs:
            tensor = {"name": "x", "datatype": "FP32", "shape": x.shape}
            reply = self.infer(
                oip.ModelInferRequest(model_name=name, inputs=[tensor], raw_input_contents=[x.tobytes()])
            )
            outputs = zip(reply.outputs, reply.raw_output_contents, strict=True)
            yield {out.name: np.frombuffer(raw, "float32").reshape(out.shape) for out, raw in outputs}

    def _enqueue(self, name, **tensor):
        reply = self.stub.EnqueueWorkload(pb.WorkloadRequest(network=name, inputs=[{"name": "x", **tensor}]))
        return {out.name: np.frombuffer(out.data, "float32").reshape(out.shape) for out in reply.outputs}

    def ways(self):
        """Each with the length of its bursts, which is greater for the quicker ones."""
        return [
            (partial(self.imported, self.local), 40 * BURST),
            (partial(self.inline, self.local), 16 * BURST),
            (partial(self.imported, self.stream), BURST),
            (partial(self.inline, self.stream), BURST),
            (self.unary, BURST // 2),
            (self.named, BURST // 2),
            (self.open_inference, BURST // 2),
        ]


def call(address, segment, answered, slot, quota, seed):
    random = np.random.default_rng(seed)
    ways = Caller(address, segment).ways()
    while answered[slot] < quota:
        way, length = ways[random.integers(len(ways))]
        shape = (min(length, quota - answered[slot]), random.choice([1, 2, 5, 64, 300]), COLUMNS)
        inputs = random.integers(-999, 999, shape).astype("float32")
        for x, outputs in zip(inputs, way(str(random.choice(list(NETWORKS))), inputs), strict=True):
            check(x, outputs)
            answered[slot] += 1


class Crowd:
    """The client processes. One that is killed is replaced, and its successor carries on its count."""

    def __init__(self, address, requests):
        self._spawn = multiprocessing.get_context("forkserver")
        self._spawn.set_forkserver_preload(["clinfer.remote.api", "tests.servers", oip.__name__])
        self._address, self._quota = address, -(-requests // CLIENTS)
        self._seeds = itertools.count()
        self._segments = [Path(f"/dev/shm/clinfer-soak-{os.getpid()}-{slot}") for slot in range(CLIENTS)]
        self.answered = self._spawn.RawArray("q", CLIENTS)
        self._processes = [self._start(slot) for slot in range(CLIENTS)]
        self.kills = 0

    def is_busy(self):
        assert not any(process.exitcode for process in self._processes), "a client failed"
        return any(process.is_alive() for process in self._processes)

    def kill_one(self, slot):
        if (victim := self._processes[slot]).is_alive():
            victim.kill()
            victim.join()
            assert victim.exitcode <= 0, "a client failed"
            self._processes[slot] = self._start(slot)
            self.kills += 1

    def close(self):
        for process, segment in zip(self._processes, self._segments, strict=True):
            process.kill()
            process.join()
            segment.unlink(missing_ok=True)

    def _start(self, slot):
        arguments = (self._address, self._segments[slot], self.answered, slot, self._quota, next(self._seeds))
        process = self._spawn.Process(target=call, args=arguments, daemon=True)
        process.start()
        return process


def usage(server):
    """Of the engine and its front ends together."""
    return np.sum([usage_of(each) for each in (psutil.Process(server.process.pid), *server.front_ends())], 0)


def usage_of(process):
    mappings = Path(f"/proc/{process.pid}/maps").read_text().count("\n")
    return process.memory_info().rss >> 20, process.num_fds(), process.num_threads(), mappings


def thread_names(server):
    names = Counter()
    for path in Path(f"/proc/{server.process.pid}/task").glob("*/comm"):
        with suppress(OSError):  # it has ended
            names[path.read_text().strip()] += 1
    return dict(names.most_common(4))


def upset(server, client, crowd):
    """Until the crowd is done. Gives the server's usage, each time with the number of answers by then."""
    samples, names = [], list(NETWORKS)
    time.sleep(UPSET_SECONDS)
    while crowd.is_busy():
        turn = len(samples)
        samples.append((sum(crowd.answered), *usage(server)))
        earlier = samples[: -STALL_SECONDS // UPSET_SECONDS]
        assert not earlier or earlier[-1][0] < samples[-1][0], f"no answer for {STALL_SECONDS} s"
        if turn % 10 == 0 or turn < 10:
            line = "{:,} answers: {} MB, {} descriptors, {} threads, {} mappings".format(*samples[-1])
            print(line, thread_names(server), flush=True)
        crowd.kill_one(turn % CLIENTS)
        name = names[turn % len(names)]
        client.load_network(model(turn % 2 + 1), name=name, **NETWORKS[name])
        client.load_network(model(1), name="passing").unload()
        time.sleep(UPSET_SECONDS)
    return samples


def is_flat(samples):
    """Compares the peak of the second half with that of the first, which holds the warm-up."""
    table = np.array(samples)
    is_late = table[:, 0] > table[-1, 0] / 2  # by answers: on a cold machine the first ones come slowly
    before, after = (half[:, 1:].max(axis=0) for half in (table[~is_late], table[is_late]))
    for unit, old, new in zip(GROWTH_ALLOWED, before, after, strict=True):
        print(f"peak {unit}: {old} in the first half, {new} in the second")
    return (after - before <= list(GROWTH_ALLOWED.values())).all()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requests", type=int, nargs="?", default=1_000_000)
    requests = parser.parse_args().requests
    with ServerProcess("--named-shm", "copy") as server, server.connect() as client:
        for version, (name, options) in itertools.product((2, 1), NETWORKS.items()):
            client.load_network(model(version), name=name, **options)
        print({network.name: [step.backend for step in network.placement] for network in client.networks()})
        began = time.monotonic()
        try:
            with closing(Crowd(server.address, requests)) as crowd:
                samples = upset(server, client, crowd)
        except Exception:
            print(f"the server's log:\n{server.log}", file=sys.stderr)
            raise
        print(
            f"{sum(crowd.answered):,} right answers in {time.monotonic() - began:.0f} s, "
            f"with {crowd.kills} clients killed and {len(samples)} networks replaced"
        )
        for transport in ("local", "stream", "unary", "oip"):
            count = server.metric("clinfer_requests_total", transport=transport, status="OK")
            print(f"{transport}: {count:,.0f}")
        wait_until(lambda: server.metric("clinfer_imports") <= CLIENTS)  # each may leave one named segment
        assert server.stop() == 0, server.log
        assert "Traceback" not in server.log, server.log
    if len(samples) < 8:
        print("too short to tell whether the server grows")
    elif not is_flat(samples):
        sys.exit("the server kept growing")


if __name__ == "__main__":
    main()
