"""Greedy decoding through a server's sequences, beside ONNX Runtime with IO binding, in one run.

python -m benchmarks.decoding [DECODER.onnx ...] [--whisper FOLDER] [--prompt 256] [--steps 64]

A decoder is an export of Optimum's or of ONNX Runtime's model builder. The folder is Optimum's for Whisper.
`benchmarks.decoding_gpu` is the same beside PyTorch.
"""

import argparse
import os
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime

from benchmarks.comparison import wait_for_quiet
from benchmarks.decoding_runs import Served, generate, loaded, wait_for_compiler
from examples.transcribe import Transcriber
from tests.servers import ServerProcess

WHISPER_PROMPT = [50258, 50259, 50359, 50363]


def session_for(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = len(os.sched_getaffinity(0))
    options.log_severity_level = 3
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


class Bound:
    """A decoder in ONNX Runtime whose caches never leave it. GroupQueryAttention's are allocated once."""

    def __init__(self, path, room=0):
        self.session = session_for(path)
        self.inputs = {each.name: each for each in self.session.get_inputs()}
        self.outputs = [each.name for each in self.session.get_outputs()]
        nodes = onnx.load(path, load_external_data=False).graph.node
        attention = next((node for node in nodes if node.op_type == "GroupQueryAttention"), None)
        self.room = room if attention else 0
        self.head = 64

    def start(self, **constant):
        self.binding, self.length = self.session.io_binding(), 0
        self.caches = {name: self._empty(each) for name, each in self.inputs.items() if "past" in name}
        for name, value in (self.caches | constant).items():
            self.binding.bind_ortvalue_input(name, value)
        for name in self.outputs if self.room else ():
            if cache := self.caches.get(name.replace("present", "past_key_values")):
                self.binding.bind_ortvalue_output(name, cache)
            else:
                self.binding.bind_output(name)

    def step(self, ids):
        binding, total = self.binding, self.length + ids.shape[1]
        feeds = {
            "input_ids": ids,
            "attention_mask": np.ones((1, total), np.int64),
            "position_ids": np.arange(self.length, total)[None],
            "use_cache_branch": np.array([self.length > 0]),
        }
        for name in feeds.keys() & self.inputs.keys():
            binding.bind_cpu_input(name, feeds[name])
        for name in ["logits"] if self.room else self.outputs:
            binding.bind_output(name)
        self.session.run_with_iobinding(binding)
        logits, *presents = binding.get_outputs()
        for name, value in zip(self.outputs[1:], () if self.room else presents, strict=False):
            if not (self.length and ".encoder." in name):
                binding.bind_ortvalue_input(name.replace("present", "past_key_values"), value)
        self.length, self._logits = total, logits
        return logits.numpy()

    def _empty(self, given):
        _, heads, _, head = given.shape
        dtype = np.float16 if "16" in given.type else np.float32
        shape = 1, heads, self.room, head if isinstance(head, int) else self.head
        return onnxruntime.OrtValue.ortvalue_from_numpy(np.zeros(shape, dtype))


def compare_decoders(server, client, path, options):
    prompt = np.random.default_rng(0).integers(0, 1000, (1, options.prompt))
    net = loaded(client, path)
    contenders = Served(client, net, options.prompt), Bound(path, options.prompt + options.steps)
    best = {}
    for turn in range(1 + options.rounds):
        for decoder in contenders:
            wait_for_compiler(server)
            wait_for_quiet()
            tokens, times = generate(decoder, prompt, options.steps)
            result = times[0], median(times[1:]), max(times[1:]) / median(times[1:])
            earlier = best.get(decoder, (None, *result))[1:] if turn > 1 else result
            best[decoder] = tokens, *map(min, earlier, result)
    (ours, *own), (theirs, *peer) = best.values()
    same = next((n for n, (a, b) in enumerate(zip(ours, theirs, strict=True)) if a != b), len(ours))
    for what, index in ((f"a prompt of {options.prompt}", 0), ("a token", 1)):
        notes = f"{own[2]:.1f} | {same} of {len(ours)}" if index else " | "
        print_row(f"{path.parent.name}, {what}", own[index], peer[index], notes)
    net.unload()


def compare_whisper(server, client, folder, options):
    """From 30 seconds of features to so many tokens. Neither side stops at the end of the text."""
    features = np.random.default_rng(0).normal(size=(1, 80, 3000)).astype(np.float32)
    ours = Transcriber(client, folder)
    encoder, decoder = session_for(folder / "encoder_model.onnx"), Bound(folder / "decoder_model_merged.onnx")

    def peer():
        [hidden] = encoder.run(None, {"input_features": features})
        decoder.start(encoder_hidden_states=onnxruntime.OrtValue.ortvalue_from_numpy(hidden))
        ids, tokens = np.array([WHISPER_PROMPT]), []
        for _ in range(options.steps):
            ids = decoder.step(ids)[:, -1:].argmax(-1)
            tokens.append(ids.item())
        return tokens

    calls = [lambda: ours.tokens(features, WHISPER_PROMPT, options.steps), peer]
    times, tokens = [[], []], [None, None]
    for _ in range(1 + options.rounds):
        for index, call in enumerate(calls):
            wait_for_compiler(server)
            wait_for_quiet()
            began = time.perf_counter()
            tokens[index] = call()
            times[index].append(1e3 * (time.perf_counter() - began))
    same = sum(a == b for a, b in zip(*tokens, strict=True))
    own, theirs = (min(each[1:]) for each in times)
    print_row(f"{folder.name}, 30 s to {options.steps} tokens", own, theirs, f" | {same} of {options.steps}")


def print_row(case, own, peer, notes):
    print(f"| {case} | {own:.1f} | {peer:.1f} | {peer / own:.2f}x | {notes} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("decoders", nargs="*", type=Path)
    parser.add_argument("--whisper", type=Path)
    parser.add_argument("--prompt", type=int, default=256)
    parser.add_argument("--steps", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--without", default="", help="fast paths to turn off, with commas between")
    options = parser.parse_args()
    print("| case | clinfer, ms | ONNX Runtime, ms | gain | slowest step over the median | same tokens |")
    print("| --- " * 6 + "|")
    with ExitStack() as stack:
        server = stack.enter_context(ServerProcess(env={"CLINFER_DISABLE": options.without}))
        client = stack.enter_context(server.connect())
        for path in options.decoders:
            compare_decoders(server, client, path, options)
        if options.whisper:
            compare_whisper(server, client, options.whisper, options)


if __name__ == "__main__":
    main()
