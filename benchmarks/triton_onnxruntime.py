"""A model for Triton's Python backend: an ONNX file on ONNX Runtime, with a batch padded to its longest."""

import json

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments):
        config = json.loads(arguments["model_config"])
        self.session = onnxruntime.InferenceSession(config["parameters"]["source"]["string_value"])
        self.inputs = {tensor.name: tensor.shape for tensor in self.session.get_inputs()}
        self.outputs = {tensor.name: tensor.shape for tensor in self.session.get_outputs()}

    def execute(self, requests):
        feeds = [{tensor.name(): tensor.as_numpy() for tensor in request.inputs()} for request in requests]
        answers = [self.session.run(None, feeds[0])] if len(feeds) == 1 else self.run_batch(feeds)
        return [triton.InferenceResponse(list(map(triton.Tensor, self.outputs, own))) for own in answers]

    def run_batch(self, feeds):
        batch = {name: padded([feed[name] for feed in feeds]) for name in self.inputs}
        outputs = list(zip(self.session.run(None, batch), self.outputs.values(), strict=True))
        answers, first = [], 0
        for feed in feeds:
            sizes = {
                symbol: size
                for name, symbols in self.inputs.items()
                for symbol, size in zip(symbols, feed[name].shape, strict=True)
                if isinstance(symbol, str)
            }
            rows = slice(first, first := first + len(next(iter(feed.values()))))
            cuts = (y[rows, *(slice(sizes.get(s)) for s in symbols[1:])] for y, symbols in outputs)
            answers.append([np.ascontiguousarray(cut) for cut in cuts])
        return answers


def padded(arrays):
    longest = np.max([x.shape[1:] for x in arrays], axis=0).astype(int)
    batch, first = np.zeros((sum(map(len, arrays)), *longest), arrays[0].dtype), 0
    for x in arrays:
        batch[first : (first := first + len(x)), *map(slice, x.shape[1:])] = x
    return batch
