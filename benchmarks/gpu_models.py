"""The architectures of the GPU benchmark, with seeded random weights that keep activations in range.

python -m benchmarks.gpu_models FOLDER NAME ...      # exports them as ONNX files
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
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


def minilm():
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    return Encoder(transformers.BertModel(transformers.BertConfig(**sizes), add_pooling_layer=False))


def vit():
    model = torchvision.models.vit_b_16()
    torch.nn.init.normal_(model.heads.head.weight, std=0.03)
    return model


MAKERS = {
    "resnet50": lambda: torchvision.models.resnet50(zero_init_residual=True),
    "mobilenet_v2": torchvision.models.mobilenet_v2,
    "vit_b_16": vit,
    "minilm": minilm,
    "efficientnet_b0": torchvision.models.efficientnet_b0,
    "convnext_tiny": torchvision.models.convnext_tiny,
    "regnet_y_800mf": torchvision.models.regnet_y_800mf,
    "squeezenet1_1": torchvision.models.squeezenet1_1,
}


def inputs_for(name, batch):
    generator = torch.Generator().manual_seed(batch)
    if name != "minilm":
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
    inputs, batch = inputs_for(name, 2), torch.export.Dim("batch")
    torch.onnx.export(
        make(name),
        inputs,
        path,
        input_names=[f"input{i}" for i in range(len(inputs))],
        output_names=["output"],
        dynamic_shapes=tuple({0: batch} for _ in inputs),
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
