"""What the client processes of the traffic benchmark run: requests whose answers are all checked."""

import pickle
from contextlib import contextmanager
from functools import cache, partial

import numpy as np

import clinfer
from benchmarks.comparison import distance
from clinfer_server.cli.load_generator import in_turn


@contextmanager
def through_clinfer(address, network, requests, _answers, *, shared=False):
    """As `triton_peer.connect`, with clinfer's client: on the gRPC stream, or through shared memory."""
    with clinfer.connect(address, transport="auto" if shared else "grpc") as client:
        net = client.network(network)
        yield [bound(net, inputs).run if shared else partial(net.run, inputs) for inputs in requests]


def bound(network, inputs):
    binding = network.bind({name: x.shape for name, x in inputs.items()})
    for name, x in inputs.items():
        binding.inputs[name][...] = x
    return binding


def save(path, requests, lone_answers):
    """Clients read them from a file, once, and so are quick to start in each round."""
    path.write_bytes(pickle.dumps((requests, lone_answers)))


@cache
def load(path):
    return pickle.loads(path.read_bytes())


@contextmanager
def checked(connect, shared, errors, network, path, index):
    """A caller for the load generator. It adds to `errors` its answers' largest distance from the lone ones.

    Inline, it sends all the requests in an order of its own. In shared memory it has one, left in place.
    """
    requests, answers = load(path)
    if shared:
        requests, answers = [requests[index % len(requests)]], [answers[index % len(answers)]]
    distances = []

    def check(call, expected):
        outputs = call()
        distances.append(distance(outputs, expected))
        if shared:
            for output in outputs.values():
                output.fill(0)  # or a request that wrote nothing would pass

    with connect(network, requests, answers, shared=shared) as calls:
        yield in_turn([partial(check, *pair) for pair in zip(calls, answers, strict=True)], index)
    errors.append(np.max(distances))
