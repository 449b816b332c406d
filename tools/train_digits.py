"""Train the demo's network, and write it beside the images that it has not seen.

    pip install scikit-learn && python tools/train_digits.py

The data is "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (UCI Machine Learning
Repository, CC BY 4.0), as scikit-learn ships it: 1,797 labelled images of 8 x 8 pixels.
"""

from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from sklearn.datasets import load_digits

import clinfer

FOLDER = Path(__file__).resolve().parents[1] / "server/clinfer_server/cli/digits"
FILTERS, CLASSES, HELD_OUT = 32, 10, 360
EPOCHS, BATCH, RATE, MOMENTUM = 60, 32, 0.05, 0.9


def gradients(weights, images, labels):
    """Of the cross-entropy of: 3 x 3 convolution, ReLU, 2 x 2 max pool, dense layer."""
    filters, filter_bias, dense, dense_bias = weights
    padded = np.pad(images[:, 0], ((0, 0), (1, 1), (1, 1)))
    patches = sliding_window_view(padded, (3, 3), axis=(1, 2)).reshape(-1, 64, 9)
    maps = np.maximum(filters @ patches.mT + filter_bias[:, None], 0).reshape(-1, FILTERS, 4, 2, 4, 2)
    pooled = maps.max(axis=(3, 5), keepdims=True)
    features = pooled.reshape(len(images), -1)
    logits = features @ dense + dense_bias
    odds = np.exp(logits - logits.max(axis=1, keepdims=True))

    d_logits = (odds / odds.sum(axis=1, keepdims=True) - np.eye(CLASSES)[labels]) / len(images)
    d_pooled = (d_logits @ dense.T).reshape(pooled.shape)
    d_maps = (d_pooled * ((maps == pooled) & (maps > 0))).reshape(-1, FILTERS, 64)
    return (d_maps @ patches).sum(0), d_maps.sum((0, 2)), features.T @ d_logits, d_logits.sum(0)


def train(images, labels, random):
    weights = [
        random.normal(0, 0.4, (FILTERS, 9)),
        np.zeros(FILTERS),
        random.normal(0, 0.05, (FILTERS * 16, CLASSES)),
        np.zeros(CLASSES),
    ]
    velocities = [np.zeros_like(weight) for weight in weights]
    for rate in np.linspace(RATE, 0, EPOCHS, endpoint=False):
        for batch in np.array_split(random.permutation(len(images)), len(images) // BATCH):
            slopes = gradients(weights, images[batch], labels[batch])
            for weight, velocity, slope in zip(weights, velocities, slopes, strict=True):
                velocity[...] = MOMENTUM * velocity - rate * slope
                weight += velocity
    return [weight.astype("float32") for weight in weights]


def network(filters, filter_bias, dense, dense_bias):
    graph = clinfer.Graph()
    x = graph.input("image", ("batch", 1, 8, 8))
    x = graph.conv(x, filters.reshape(FILTERS, 1, 3, 3), filter_bias, padding=1, name="conv")
    x = graph.pool(graph.relu(x, name="relu"), "max", 2, stride=2, name="pool")
    x = graph.op("Gemm", graph.op("Flatten", x, name="flatten"), dense, dense_bias, name="dense")
    graph.output("probabilities", graph.softmax(x, name="softmax"))
    return graph


def main():
    random = np.random.default_rng(0)
    digits = load_digits()
    images = (digits.images[:, None] / 16).astype("float32")
    unseen, seen = np.split(random.permutation(len(images)), [HELD_OUT])
    weights = train(images[seen], digits.target[seen], random)
    (FOLDER / "digits.onnx").write_bytes(network(*weights).to_onnx())
    np.savez_compressed(FOLDER / "held_out.npz", image=images[unseen], label=digits.target[unseen])


if __name__ == "__main__":
    main()
