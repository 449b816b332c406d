"""What the decoding benchmarks share: a greedy loop, and a decoder in a server."""

import time

import numpy as np

from tests.servers import wait_until

LONGEST_COMPILE_SECONDS = 300


def loaded(client, path):
    return client.load_network(path, name="decoder", state="auto")


def wait_for_compiler(server):
    wait_until(lambda: not server.metric("clinfer_specialising"), LONGEST_COMPILE_SECONDS)


class Served:
    """One sequence at a time, with its logits in shared memory."""

    def __init__(self, client, net, prompt):
        self.net, self.sequence = net, None
        with net.sequence() as sequence:
            logits = sequence.run({"input_ids": [[0]]})["logits"]
        memories = {
            count: client.shared_tensor((1, count, logits.shape[2]), logits.dtype) for count in (1, prompt)
        }
        self.outputs = {count: (x.array, net.import_outputs({"logits": x})) for count, x in memories.items()}

    def start(self):
        if self.sequence:
            self.sequence.close()
        self.sequence = self.net.sequence()

    def step(self, ids):
        logits, imports = self.outputs[ids.shape[1]]
        self.sequence.run({"input_ids": ids}, imports)
        return logits


def greedy(logits):
    """The likeliest next token of each row. NumPy is slow on float16, whose bits are ordered as integers."""
    last = logits[:, -1:]
    if last.dtype == np.float16 and (bits := last.view(np.int16)).max(-1).min() > 0:
        return bits.argmax(-1)
    return last.argmax(-1)


def generate(decoder, prompt, steps):
    """The first row's tokens, and the ms for the prompt and for each step, with the choice of a token."""
    decoder.start()
    ids, tokens, times = prompt, [], []
    for _ in range(1 + steps):
        began = time.perf_counter()
        ids = greedy(decoder.step(ids))
        times.append(1e3 * (time.perf_counter() - began))
        tokens.append(int(ids[0, 0]))
    return tokens, times
