"""The demo's network and its images, which tests use as a real model."""

import numpy as np

from clinfer_server.cli.demo import FILES

MODEL = FILES / "digits.onnx"
with np.load(FILES / "held_out.npz") as held_out:
    IMAGES, LABELS = held_out["image"], held_out["label"]
