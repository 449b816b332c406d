"""Print the likeliest classes of an image. The network takes floats as [batch, channels, height, width].

pip install pillow
clinfer serve resnet50.onnx &
python examples/classify_image.py resnet50 cat.jpg --labels labels.txt
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import clinfer

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("network")
parser.add_argument("image", type=Path)
parser.add_argument("--labels", type=Path, help="a UTF-8 file with one line for each class")
parser.add_argument(
    "--mean", type=float, nargs="+", default=[0.485, 0.456, 0.406], help="default: ImageNet's"
)
parser.add_argument("--std", type=float, nargs="+", default=[0.229, 0.224, 0.225], help="default: ImageNet's")
parser.add_argument("--address", default="127.0.0.1:8001")
arguments = parser.parse_args()

with clinfer.connect(arguments.address, wait=30) as client:
    net = client.network(arguments.network)
    (pixels,) = net.inputs
    _, channels, height, width = (
        size if isinstance(size, int) else usual
        for size, usual in zip(pixels.shape, (1, 3, 224, 224), strict=True)
    )
    picture = ImageOps.exif_transpose(Image.open(arguments.image)).convert("L" if channels == 1 else "RGB")
    image = (np.atleast_3d(ImageOps.fit(picture, (width, height))) / 255 - arguments.mean) / arguments.std
    outputs = net.run({pixels.name: image.transpose(2, 0, 1)[None].astype("float32")})

scores = outputs[net.outputs[0].name].ravel()
labels = (
    arguments.labels.read_text("utf-8-sig").strip().splitlines() if arguments.labels else range(len(scores))
)
if len(labels) != len(scores):
    parser.error(f"the network has {len(scores)} classes, but {arguments.labels} has {len(labels)} lines")
for best in np.argsort(-scores)[:3]:
    print(f"{scores[best]:8.3f}  {labels[best]}")
