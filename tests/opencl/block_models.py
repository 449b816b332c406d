"""Models with block weights. Many operators share one model, so that they cost one compile."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

INT4, UINT4, INT2, BFLOAT16 = (
    helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name))
    for name in ("INT4", "UINT4", "INT2", "BFLOAT16")
)


class BlockModel:
    """Every float input has an open number of rows, and every result is an output."""

    def __init__(self, opset=21):
        self.random = np.random.default_rng(0)
        self._opset = opset
        self._nodes, self._constants, self._inputs, self._outputs = [], [], {}, []

    def constant(self, array):
        self._constants.append(numpy_helper.from_array(np.asarray(array), f"w{len(self._constants)}"))
        return self._constants[-1].name

    def input(self, *shape, dtype=np.float32, values=None):
        """`values` is a range of integers."""
        name = f"x{len(self._inputs)}"
        self._inputs[name] = (shape, np.dtype(dtype), values)
        return name

    def node(self, op, *inputs, domain="", **attributes):
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        result = f"{len(self._nodes)}: {op}"
        self._nodes.append(helper.make_node(op, names, [result], result, domain=domain, **attributes))
        return result

    def output(self, op, *inputs, **attributes):
        self._outputs.append(self.node(op, *inputs, **attributes))
        return self._outputs[-1]

    def bytes(self, *shape):
        return self.random.integers(0, 256, shape, np.uint8)

    def codes(self, dtype, *shape):
        return self.bytes(*shape).view(np.int8).astype(dtype)

    def scales(self, *shape, dtype=np.float32):
        return self.random.uniform(-0.1, 0.1, shape).astype(dtype)

    def matmul(
        self, k, n, block=32, bits=4, *, zeros=None, bias=False, dtype=np.float32, x=None, **attributes
    ):
        """MatMulNBits. `zeros` is "packed" or "float"."""
        blocks = -(-k // block)
        zero_points = {
            None: "",
            "packed": self.bytes(n, -(-blocks * bits // 8)),
            "float": self.random.uniform(0, 2**bits, (n, blocks)).astype(dtype),
        }
        return self.output(
            "MatMulNBits",
            x or self.input("rows", k, dtype=dtype),
            self.bytes(n, blocks, block * bits // 8),
            self.scales(n, blocks, dtype=dtype),
            zero_points[zeros],
            attributes.pop("g_idx", ""),
            self.scales(n, dtype=dtype) if bias else "",
            domain="com.microsoft",
            **{"K": k, "N": n, "bits": bits, "block_size": block, **attributes},
        )

    def dequantised(self, dtype, shape, axis, block=0, *, zeros=False):
        """DequantizeLinear. With no axis, it has one scale."""
        steps = () if axis is None else (shape[axis],)
        if block:
            steps = tuple(-(-size // block) if i == axis else size for i, size in enumerate(shape))
        inputs = [self.codes(dtype, *shape), self.scales(*steps), *[self.codes(dtype, *steps)] * zeros]
        return self.node("DequantizeLinear", *inputs, axis=axis or 0, block_size=block)

    def feeds(self, rows, length=5):
        feeds = {}
        for name, (shape, dtype, values) in self._inputs.items():
            sizes = [{"rows": rows, "length": length}.get(size, size) for size in shape]
            drawn = self.random.integers(*values, sizes) if values else self.random.standard_normal(sizes)
            feeds[name] = drawn.astype(dtype)
        return feeds

    def to_onnx(self):
        inputs = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
            for name, (shape, dtype, _) in self._inputs.items()
        ]
        outputs = map(helper.make_empty_tensor_value_info, self._outputs)
        graph = helper.make_graph(self._nodes, "blocks", inputs, list(outputs), self._constants)
        opsets = [helper.make_opsetid("", self._opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()
