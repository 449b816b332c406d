"""The architectures of the GPU benchmarks, with seeded random weights that keep activations in range.

python -m benchmarks.gpu_models FOLDER NAME ...      # exports them as ONNX files
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import torchvision
import transformers


class Encoder(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


class MeanPooledEncoder(Encoder):
    """Gives one embedding for a text of any length."""

    def forward(self, input_ids, attention_mask):
        return mean_pooled(super().forward(input_ids, attention_mask), attention_mask)


def mean_pooled(hidden, mask):
    weights = mask.unsqueeze(-1).to(hidden.dtype)
    return (hidden * weights).sum(1) / weights.sum(1).clamp(min=1)


def bert(kind, layers, width, heads):
    config = transformers.BertConfig(
        num_hidden_layers=layers, hidden_size=width, num_attention_heads=heads, intermediate_size=4 * width
    )
    return kind(transformers.BertModel(config, add_pooling_layer=False))


def vit():
    model = torchvision.models.vit_b_16()
    torch.nn.init.normal_(model.heads.head.weight, std=0.03)
    return model


ENCODERS = {
    "minilm": partial(bert, Encoder, 6, 384, 12),
    "bert_small": partial(bert, MeanPooledEncoder, 4, 512, 8),
    "bert_base": partial(bert, MeanPooledEncoder, 12, 768, 12),
    "bert_large": partial(bert, MeanPooledEncoder, 24, 1024, 16),
}
MAKERS = {
    **ENCODERS,
    "resnet34": torchvision.models.resnet34,
    "resnet50": lambda: torchvision.models.resnet50(zero_init_residual=True),
    "mobilenet_v2": torchvision.models.mobilenet_v2,
    "vit_b_16": vit,
    "efficientnet_b0": torchvision.models.efficientnet_b0,
    "convnext_tiny": torchvision.models.convnext_tiny,
    "regnet_y_800mf": torchvision.models.regnet_y_800mf,
    "squeezenet1_1": torchvision.models.squeezenet1_1,
}


def inputs_for(name, batch):
    generator = torch.Generator().manual_seed(batch)
    if name not in ENCODERS:
        return (torch.randn(batch, 3, 224, 224, generator=generator),)
    lengths = torch.randint(64, 129, (batch, 1), generator=generator)
    return torch.randint(30000, (batch, 128), generator=generator), (torch.arange(128) < lengths).long()


def make(name):
    """Batch norms get the statistics of real activations, and scales that do not amplify rounding."""
    torch.manual_seed(0)
    model = MAKERS[name]()
    norms = [layer for layer in model.modules() if isinstance(layer, torch.nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
        torch.nn.init.uniform_(norm.weight, 0.2, 0.5)
        torch.nn.init.uniform_(norm.bias, 0.2, 0.6)
    if norms:
        with torch.no_grad():
            model.train()(*inputs_for(name, 8))
    return model.eval()


def export(name, path):
    model, inputs, open_sizes = make(name), inputs_for(name, 2), {0: torch.export.Dim("batch")}
    if isinstance(model, MeanPooledEncoder):
        open_sizes[1] = torch.export.Dim("length", max=512)
    torch.onnx.export(
        model,
        inputs,
        path,
        input_names=[f"input{i}" for i in range(len(inputs))],
        output_names=["output"],
        dynamic_shapes=tuple(open_sizes for _ in inputs),
        external_data=False,
        verbose=False,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="+", choices=MAKERS)
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    paths = [arguments.folder / f"{name}.onnx" for name in arguments.names]
    with ProcessPoolExecutor(len(paths), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(export, arguments.names, paths))


if __name__ == "__main__":
    main()
