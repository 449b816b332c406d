"""The peers of the GPU benchmark. Each gives a function that runs once, from host memory to host memory."""

import os

import torch


def _pinned(model, inputs, dtype):
    """Inputs and outputs stay float32 on the host, as ours do."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    model = model.to("cuda", dtype)

    def forward(*tensors):
        return model(*(x.to(dtype) if x.is_floating_point() else x for x in tensors)).float()

    return forward, [x.pin_memory() for x in inputs], [x.cuda() for x in inputs]


def _transferring(step, hosts, devices):
    result = torch.empty_like(step(), device="cpu").pin_memory()

    def run():
        for device, host in zip(devices, hosts, strict=True):
            device.copy_(host, non_blocking=True)
        result.copy_(step(), non_blocking=True)
        torch.cuda.synchronize()
        return result.numpy()

    return run


def eager(model, inputs):
    forward, hosts, devices = _pinned(model, inputs, torch.float32)
    return _transferring(lambda: forward(*devices), hosts, devices)


def compiled(model, inputs, dtype):
    """`torch.compile` with frozen weights, replayed as a CUDA graph."""
    forward, hosts, devices = _pinned(model, inputs, dtype)
    forward = torch.compile(forward, dynamic=False, options={"freezing": True})
    with torch._inductor.config.patch(freezing=True), torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            forward(*devices)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = forward(*devices)

    def step():
        graph.replay()
        return output

    step.weights = forward  # the graph refers to memory that this keeps
    return _transferring(step, hosts, devices)


def tinygrad(path, inputs):
    os.environ["DEV"] = "CL"
    from tinygrad import Tensor, TinyJit
    from tinygrad.nn.onnx import OnnxRunner

    runner, array = OnnxRunner(path), inputs[0].numpy()
    step = TinyJit(lambda x: runner({"input0": x})["output"].realize())
    return lambda: step(Tensor(array).realize()).numpy()
