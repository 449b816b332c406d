"""Llamas with random float16 weights: exported from transformers, and as a peer with a static cache."""

import copy

import torch
from torch.nn import functional
from transformers import DynamicCache, LlamaConfig, LlamaForCausalLM

_FIELDS = "hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads vocab_size"
SIZES = {
    "tiny": (128, 256, 2, 4, 2, 1000),
    "135m": (576, 1536, 30, 9, 3, 49152),
    "1b": (2048, 8192, 16, 32, 8, 128256),
}
"""The last two are those of SmolLM2-135M and of Llama 3.2 1B."""


def make(name):
    torch.manual_seed(0)
    config = LlamaConfig(**dict(zip(_FIELDS.split(), SIZES[name], strict=True)), tie_word_embeddings=True)
    return LlamaForCausalLM(config).eval().half()


class _WithCaches(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, position_ids, pasts):
        cache = DynamicCache()
        for number, (keys, values) in enumerate(zip(pasts[::2], pasts[1::2], strict=True)):
            cache.update(keys[:, :, :0], values[:, :, :0], number)
            cache.layers[number].keys, cache.layers[number].values = keys, values
        logits = self.model(input_ids, attention_mask, position_ids, cache, use_cache=True).logits
        return logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))


def export(model, path):
    """With the names that Optimum gives."""
    config, (batch, tokens, past, total) = (
        model.config,
        map(torch.export.Dim, ("batch", "tokens", "past", "total")),
    )
    caches = [f"{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in ("key", "value")]
    pasts = [torch.zeros(2, config.num_key_value_heads, 5, config.head_dim).half() for _ in caches]
    ids, mask, positions = (torch.ones(2, length, dtype=torch.int64) for length in (3, 8, 3))
    by_token = {0: batch, 1: tokens}
    torch.onnx.export(
        _WithCaches(model).eval(),
        (ids, mask, positions, pasts),
        path,
        input_names=[
            "input_ids",
            "attention_mask",
            "position_ids",
            *(f"past_key_values.{x}" for x in caches),
        ],
        output_names=["logits", *(f"present.{x}" for x in caches)],
        dynamic_shapes=(by_token, {0: batch, 1: total}, by_token, [{0: batch, 2: past} for _ in caches]),
        dynamo=True,
        verbose=False,
    )


class StaticDecoder:
    """The model's own modules over caches of a fixed size. A step is compiled to a CUDA graph."""

    def __init__(self, model, rows, room, device):
        self.model, config = copy.deepcopy(model).to(device).requires_grad_(False), model.config
        shape = rows, config.num_key_value_heads, room, config.head_dim
        self.caches = [[torch.zeros(shape, device=device).half() for _ in "kv"] for _ in model.model.layers]
        self.slots = torch.arange(room, device=device)
        self.ids, self.position = (
            torch.zeros(rows, 1, dtype=torch.int64, device=device),
            self.slots[:1].clone(),
        )
        self.host_ids, self.length, self.graph = self.ids.cpu(), 0, None
        if device == "cuda":
            self._capture()

    def start(self):
        self.length = 0

    def step(self, ids):
        """One row of ids is given to every row."""
        ids, positions = torch.as_tensor(ids), self.slots[self.length : self.length + ids.shape[1]]
        self.length += ids.shape[1]
        if not self.graph or ids.shape[1] > 1:
            rows = ids.to(self.ids.device).expand(len(self.ids), -1)
            return self._forward(rows, positions).cpu().numpy()
        self.ids.copy_(self.host_ids.copy_(ids), non_blocking=True)
        self.position.copy_(positions)
        self.graph.replay()
        self.host_logits.copy_(self.logits, non_blocking=True)
        torch.cuda.synchronize()
        return self.host_logits.numpy()

    def _capture(self):
        torch._dynamo.reset()
        self.compiled = torch.compile(self._forward, dynamic=False, fullgraph=True)
        with torch.no_grad():
            with torch.cuda.stream(torch.cuda.Stream()):
                torch.cuda.synchronize()
                for _ in range(3):
                    self.compiled(self.ids, self.position)
            torch.cuda.synchronize()
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                self.logits = self.compiled(self.ids, self.position)
        self.graph, self.host_ids = graph, self.host_ids.pin_memory()
        self.host_logits = self.logits.cpu().pin_memory()

    def _forward(self, ids, positions):
        """The logits of each row's last token."""
        model, head = self.model.model, self.model.config.head_dim
        x = model.embed_tokens(ids)
        cos, sin = (each[:, None] for each in model.rotary_emb(x, positions[None]))
        is_visible = (self.slots <= positions[:, None])[None, None]

        def heads(y):
            return y.unflatten(-1, (-1, head)).transpose(1, 2)

        def turned(y):
            return y * cos + torch.cat([-y[..., head // 2 :], y[..., : head // 2]], -1) * sin

        for layer, (keys, values) in zip(model.layers, self.caches, strict=True):
            attention, normal = layer.self_attn, layer.input_layernorm(x)
            keys.index_copy_(2, positions, turned(heads(attention.k_proj(normal))))
            values.index_copy_(2, positions, heads(attention.v_proj(normal)))
            queries = turned(heads(attention.q_proj(normal)))
            mixed = functional.scaled_dot_product_attention(
                queries, keys, values, is_visible, enable_gqa=True
            )
            x = x + attention.o_proj(mixed.transpose(1, 2).flatten(2))
            x = x + layer.mlp(layer.post_attention_layernorm(x))
        return self.model.lm_head(model.norm(x[:, -1:]))
