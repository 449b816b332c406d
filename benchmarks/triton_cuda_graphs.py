"""A model for Triton's Python backend: a network of gpu_models.py in fp16, as CUDA graphs of padded batches.

Each request is one row.
"""

import json
from bisect import bisect_left

import torch
import triton_python_backend_utils as triton
from torch.nn import functional

from benchmarks import gpu_models

ROWS = (1, 2, 4, 6, 8, 12, 16, 24, 32)
LENGTHS = range(32, 257, 32)


class FusedEncoder(torch.nn.Module):
    """A MeanPooledEncoder with one matmul for queries, keys and values, and no wait for the GPU."""

    def __init__(self, encoder):
        super().__init__()
        self.bert = encoder.model
        self.heads = self.bert.config.num_attention_heads
        self.projections = torch.nn.ModuleList()
        for layer in self.bert.encoder.layer:
            parts = [getattr(layer.attention.self, name) for name in ("query", "key", "value")]
            joined = torch.nn.Linear(parts[0].in_features, 3 * parts[0].out_features)
            joined.weight.data = torch.cat([part.weight for part in parts])
            joined.bias.data = torch.cat([part.bias for part in parts])
            self.projections.append(joined)

    def forward(self, ids, mask):
        tables, (rows, length) = self.bert.embeddings, ids.shape
        places = tables.position_embeddings.weight[:length] + tables.token_type_embeddings.weight[0]
        hidden = tables.LayerNorm(tables.word_embeddings(ids) + places)
        bias = ((mask - 1) * 10_000).to(hidden.dtype).view(rows, 1, 1, length)
        for layer, projection in zip(self.bert.encoder.layer, self.projections, strict=True):
            heads = projection(hidden).view(rows, length, 3 * self.heads, -1).transpose(1, 2)
            context = functional.scaled_dot_product_attention(*heads.chunk(3, dim=1), attn_mask=bias)
            hidden = layer.attention.output(context.transpose(1, 2).reshape(hidden.shape), hidden)
            hidden = layer.output(layer.intermediate(hidden), hidden)
        return gpu_models.mean_pooled(hidden.float(), mask)


class Replay:
    """A network captured for inputs of one shape, which are staged in pinned memory."""

    def __init__(self, network, examples):
        self.staged = [example.pin_memory() for example in examples]
        self.inputs = [example.cuda() for example in examples]
        network(*self.inputs)  # cuDNN chooses its algorithms, which it cannot do in a capture
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.output = network(*self.inputs)

    def __call__(self, requests):
        for position, (staged, on_device) in enumerate(zip(self.staged, self.inputs, strict=True)):
            batch = staged.numpy()
            for row, request in enumerate(requests):
                (x,) = request[position]
                batch[row, : len(x)] = x
                batch[row, len(x) :] = 0
            on_device[: len(requests)].copy_(staged[: len(requests)], non_blocking=True)
        self.graph.replay()
        return self.output[: len(requests)].cpu()


class TritonPythonModel:
    def initialize(self, arguments):
        torch.set_num_threads(1)
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = True
        config = json.loads(arguments["model_config"])
        self.input_names = [tensor["name"] for tensor in config["input"]]
        model = gpu_models.make(config["parameters"]["source"]["string_value"])
        if isinstance(model, gpu_models.MeanPooledEncoder):
            self.model, self.sizes = FusedEncoder(model).cuda().half().eval(), LENGTHS
            self.replays = {
                (rows, length): Replay(self.model, torch.ones(2, rows, length, dtype=torch.int64).unbind())
                for rows in ROWS
                for length in LENGTHS
            }
        else:
            self.model, self.sizes = model.cuda().half().to(memory_format=torch.channels_last), [3]
            self.replays = {
                (rows, 3): Replay(self.classify, [torch.zeros(rows, 3, 224, 224)]) for rows in ROWS
            }

    def classify(self, images):
        return self.model(images.to(torch.float16, memory_format=torch.channels_last)).float()

    def execute(self, requests):
        """Tensors go through DLPack. Under NumPy 2 the backend's own arrays are wrong, both in and out."""
        arrays = [[as_array(request, name) for name in self.input_names] for request in requests]
        longest = max(request[0].shape[1] for request in arrays)
        replay = self.replays[
            ROWS[bisect_left(ROWS, len(arrays))], self.sizes[bisect_left(self.sizes, longest)]
        ]
        outputs = (triton.Tensor.from_dlpack("output", torch.to_dlpack(y)) for y in replay(arrays).split(1))
        return [triton.InferenceResponse([output]) for output in outputs]


def as_array(request, name):
    return torch.from_dlpack(triton.get_input_tensor_by_name(request, name).to_dlpack()).numpy()
