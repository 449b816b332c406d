"""Strings, signatures and metadata on the command line."""

import json
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.formats.tflite_models import with_signatures
from tests.onnx_text import parse
from tests.servers import COMMAND, environment


@pytest.fixture
def echo(client):
    def load(shape):
        model = parse(f"g (string{shape} text) => (string{shape} same) {{ same = Identity(text) }}")
        onnx.helper.set_model_props(model, {"names": "cat\x1b[2J" + "x" * 200})
        return client.load_network(model.SerializeToString()).name

    return load


@pytest.mark.parametrize(
    ("shape", "content", "expected"),
    [
        ("[N]", "é\n\n b\0\n", ["é", "", " b\0"]),
        ("[N,1]", "\ufeffé\r\nb", [["é"], ["b"]]),
        ("[1,N]", "é\nb\n", [["é", "b"]]),
        ("", "é\n", "é"),
    ],
)
def test_each_line_is_a_string(command, echo, shape, content, expected):
    Path("lines.txt").write_bytes(content.encode())
    assert json.loads(command("run", echo(shape), "lines.txt", "--json").out)["same"]["data"] == expected


@pytest.mark.parametrize(
    ("shape", "content", "message"),
    [
        ("[N,2]", b"a\nb\n", "2 lines of lines.txt do not fit input 'text' of shape [N, 2]"),
        ("", b"a\nb\n", "do not fit"),
        ("[N]", "é".encode("cp1252"), "save it as UTF-8"),
        ("[N]", b"a\0", "ends in NUL"),
    ],
)
def test_text_that_would_be_changed_is_refused(command, echo, shape, content, message):
    Path("lines.txt").write_bytes(content)
    done = command("run", echo(shape), "text=lines.txt", "--output", "out.npz")
    assert done.status == 1
    assert message in done.err


def test_numpy_files_need_no_pickle(command, echo):
    np.save("table.npy", [["é", "b"]])
    assert command("run", echo("[N,2]"), "table.npy", "--output", "out.npy").out == "same string [1, 2]\n"
    assert np.load("out.npy").tolist() == [["é", "b"]]


def test_text_is_escaped_where_the_terminal_lacks_it(server, echo, tmp_path):
    (tmp_path / "lines.txt").write_bytes("é".encode())
    line = [*COMMAND, "run", echo("[N]"), tmp_path / "lines.txt", "--address", server.address]
    assert b"['\\xe9']" in subprocess.check_output(line, env=environment(PYTHONIOENCODING="ascii"))


def test_inspect_shows_metadata(command, echo):
    shown = command("inspect", echo("[N]")).out
    assert "'cat\\x1b[2Jxxx" in shown
    assert "x" * 100 not in shown
    assert json.loads(command("inspect", echo("[N]"), "--json").out)["metadata"]["names"].endswith("x" * 200)


def test_a_signature_is_chosen(command):
    Path("signed.tflite").write_bytes(with_signatures())
    np.save("x.npy", np.float32([3]))
    done = command("run", "signed.tflite", "x=x.npy", "--signature", "square", "--backends", "cpu", "--json")
    assert json.loads(done.out)["t1"]["data"] == [9]
    assert command("load", "signed.tflite", "--signature", "square").status == 0
    assert "signatures: negate, square (this one), train" in command("inspect", "signed").out
    assert "does not serve" in command("run", "signed", "x.npy", "--signature", "negate").err
    command("unload", "signed")
