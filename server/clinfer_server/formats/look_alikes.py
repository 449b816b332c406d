"""Recognises files that people mistake for models by their first bytes, to say what they are."""

import re

from clinfer.errors import InvalidModelError

_EXPORT = "export the network to ONNX (torch.onnx.export) or TFLite"

_LOOK_ALIKES = {
    rb"\Z": "empty; download or export it again",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the real file with `git lfs pull`",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|!--)": (
        "an HTML or XML page; download the raw file, not the page that shows it"
    ),
    rb"PK\x03\x04.*(data\.pkl|constants\.pkl|/version|\.format_version)": f"a PyTorch checkpoint; {_EXPORT}",
    rb"\x80[\x02-\x05]": f"a PyTorch checkpoint or another Python pickle; {_EXPORT}",
    rb"PK\x03\x04": "a ZIP archive; unpack it and load the .onnx or .tflite file inside",
    rb"\x1f\x8b\x08": "a gzip archive; unpack it and load the .onnx or .tflite file inside",
    rb"\x89HDF": f"a Keras (HDF5) file; {_EXPORT}",
    rb"GGUF": f"a GGUF file; {_EXPORT}",
    rb".{4}\0{4}\{\s*\"": f"a safetensors file, which holds weights but no graph; {_EXPORT}",
    rb".{4}ORTM": "in ONNX Runtime's own .ort format; load the .onnx file that it was made from",
    rb"\s*\{\s*\"": "JSON text, perhaps a configuration or a failed download's error message",
}


def refuse_look_alike(head: bytes) -> None:
    for pattern, explanation in _LOOK_ALIKES.items():
        if re.match(pattern, head, re.DOTALL):
            raise InvalidModelError(f"expected an ONNX or TFLite model, but the file is {explanation}")
