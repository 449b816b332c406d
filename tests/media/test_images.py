"""Images in, through a server."""

import base64
import io
import struct
import zlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import clinfer
from clinfer_server import Runtime
from clinfer_server.media.decoding import ImageFile
from clinfer_server.media.resampling import taps
from tests.media import models
from tests.media.models import frame, saved, seen

PHOTO = frame(40, 61)


def assert_seen(outputs, frames):
    np.testing.assert_allclose(outputs["seen"], list(map(seen, frames)), atol=1e-5)


def decoded(file):
    return np.asarray(Image.open(io.BytesIO(file)).convert("RGB"))


def with_orientation(pixels, orientation):
    exif = Image.Exif()
    exif[274] = orientation
    return saved(pixels, exif=exif)


def claiming(width, height):
    """A small PNG whose header says otherwise."""
    file, header = saved(PHOTO), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def test_files_as_they_are_saved(caller):
    image, grey = Image.fromarray(PHOTO), PHOTO[..., :1].repeat(3, 2)
    jpegs = [saved(image.convert(mode), "JPEG") for mode in ("RGB", "L", "CMYK")]
    palette = saved(image.convert("P"), transparency=3)
    cases = [
        *((file, decoded(file)) for file in (*jpegs, saved(image, "JPEG", progressive=True), palette)),
        (saved(np.dstack([PHOTO, PHOTO[..., 0]])), PHOTO),
        (saved(PHOTO[..., 0].astype("uint16") * 257), grey),
        (with_orientation(np.rot90(PHOTO), 6), PHOTO),
        (with_orientation(PHOTO[:, ::-1], 2), PHOTO),
        (bytearray(saved(PHOTO)), PHOTO),
        (base64.b64encode(saved(PHOTO)).decode(), PHOTO),
        ("data:image/png;base64," + base64.b64encode(saved(PHOTO)).decode(), PHOTO),
    ] * 2
    files, frames = zip(*cases, strict=True)
    assert_seen(caller.network("classifier").run({"image": list(files)}), frames)


def test_frames_inline_and_imported(caller):
    network, two = caller.network("classifier"), np.array([PHOTO, PHOTO[::-1]])
    assert_seen(network.run({"image": PHOTO}), [PHOTO])
    assert_seen(network.run({"image": two}), two)
    assert_seen(network.run({"image": list(two)}), two)
    shared = caller.shared_tensor(PHOTO.shape, "uint8")
    imports = network.import_inputs({"image": shared})
    with network.bind({"image": two.shape}) as bound:
        for pixels in (two, 255 - two):
            shared.array[...], bound.inputs["image"][...] = pixels[0], pixels
            assert_seen(network.run(imports), pixels[:1])
            assert_seen(network.run({"image": shared}), pixels[:1])
            assert_seen(bound.run(), pixels)


def test_a_list_of_files_can_fill_an_imported_output(caller):
    network, frames = caller.network("classifier"), [frame(20 + index, 30) for index in range(20)]
    shared = caller.shared_tensor((20, 3, 14, 14), "float32")
    network.run({"image": list(map(saved, frames))}, {"seen": shared})
    assert_seen({"seen": shared.array}, frames)


def test_the_bare_model_and_its_labels(caller):
    network = caller.network("classifier")
    assert network.outputs[0].labels == ("red", "green", "blue")
    with network.bind({"pixel_values": (1, 3, 14, 14)}) as bound:
        bound.inputs["pixel_values"][...] = 2
        assert bound.run()["logits"].tolist() == [[2, 2, 2]]


@pytest.mark.parametrize(
    ("image", "error", "message"),
    [
        (b"", clinfer.InvalidArgumentError, "image 1 is not a JPEG or PNG"),
        ("cat.jpg", clinfer.InvalidArgumentError, "image 1 is not a JPEG or PNG"),
        (saved(PHOTO, "GIF"), clinfer.InvalidArgumentError, "image 1 is not a JPEG or PNG"),
        (saved(PHOTO, "JPEG")[:-300], clinfer.InvalidArgumentError, "image 1 is damaged: .*truncated"),
        (claiming(9000, 9000), clinfer.ResourceExhaustedError, "image 1 is too large.* 9,000 by 9,000"),
        (claiming(20000, 1), clinfer.ResourceExhaustedError, "image 1 is too large"),
        (claiming(2**31 - 1, 2**31 - 1), clinfer.ResourceExhaustedError, "image 1 is too large"),
    ],
    ids=range(7),
)
def test_a_bad_file_fails_alone(caller, image, error, message):
    network = caller.network("classifier")
    before, bad, after = (network.submit({"image": [saved(PHOTO), *more]}) for more in ([], [image], []))
    with pytest.raises(error, match=message):
        bad.result()
    assert_seen(before.result(), [PHOTO])
    assert_seen(after.result(), [PHOTO])


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (PHOTO.astype("float32"), r"RGB frames as uint8 .* got float32 \[40, 61, 3\]"),
        (PHOTO.transpose(2, 0, 1), r"got uint8 \[3, 40, 61\]"),
        (PHOTO[:0], "has no pixels"),
        ([], "holds no image"),
        ([b"\xff"] * 257, "may have 256 images"),
        ([claiming(8000, 8000)] * 3, "pixels in all, got 192,000,000"),
    ],
    ids=range(6),
)
def test_a_bad_request_is_refused(caller, image, message):
    with pytest.raises((clinfer.InvalidArgumentError, clinfer.ResourceExhaustedError), match=message):
        caller.network("classifier").run({"image": image})


@pytest.mark.parametrize("portable", [False, True])
def test_no_size_waits_for_the_compiler(folders, portable):
    sizes = [(1, 1), (1, 90), (90, 1), (14, 14), (16, 16), (17, 16), (480, 640), (1201, 999)]
    with Runtime(backends=["opencl"], portable=portable) as runtime:
        network = runtime.load_network(folders["classifier"])
        before = runtime.statistics()
        for size in sizes:
            assert_seen(network.run({"image": frame(*size)}), [frame(*size)])
        after = runtime.statistics()
    assert after.cache_hits + after.cache_misses == before.cache_hits + before.cache_misses > 0


@given(
    st.integers(1, 300),
    st.integers(1, 300),
    st.sampled_from(["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]),
)
def test_taps_give_what_pillow_gives(size, resized, resample):
    row = frame(1, size)
    expected = Image.fromarray(row).resize((resized, 1), Image.Resampling[resample.upper()])
    indices, weights = taps(size, resized, resized, resample, True)
    sums = (row[0][indices] * weights[..., None]).sum(0)
    np.testing.assert_array_equal(((sums + 2**21) >> 22).clip(0, 255), np.asarray(expected)[0])


@settings(max_examples=300)
@given(
    st.sampled_from(["JPEG", "PNG"]), st.dictionaries(st.integers(0, 700), st.integers(0, 255), max_size=4)
)
@pytest.mark.filterwarnings("ignore")
def test_a_damaged_file_is_decoded_or_refused(kind, changes):
    exif = Image.Exif()
    exif[274] = 6
    file = bytearray(saved(models.frame(20, 20), kind, exif=exif))
    for place, byte in changes.items():
        file[place] = byte
    try:
        pixels = ImageFile("it", bytes(file)).pixels()
    except (clinfer.InvalidArgumentError, clinfer.ResourceExhaustedError):
        assert changes
    else:
        assert (pixels.dtype, pixels.shape[2:]) == (np.uint8, (3,))
