"""A TFLite file's metadata: its text buffers, the TFLITE_METADATA flatbuffer, and its zipped files."""

import io
import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice

from flatbuffers import number_types, table

from clinfer.tensor_info import Labels, TensorInfo
from clinfer_server.formats.metadata import MAX_BYTES, leave_out, lines_of, within_limit
from clinfer_server.formats.tflite.file import MALFORMED, TfliteFile

_SCHEMA_BUFFER = "TFLITE_METADATA"
_MOST_ENTRIES = 256
"""Of any list in the flatbuffer, and of files."""
_MOST_TEXT_BYTES = 1 << 16
"""Of one text in the flatbuffer. Its tables may all point to the same."""
_ARCHIVE_BYTES = 64 << 20
"""The archive is looked for in so many of the file's last bytes."""

# Fields of metadata_schema.fbs, by their positions in its tables.
_MODEL_TEXTS = {"name": 0, "description": 1, "version": 2, "author": 4, "license": 5}
_SUBGRAPHS, _INPUTS, _OUTPUTS = 3, 2, 3
_TENSOR_TEXTS = {"name": 0, "description": 1}
_PROCESS_UNITS, _ASSOCIATED_FILES = 4, 6
_OPTIONS_TYPE, _OPTIONS, _NORMALIZATION = 0, 1, 1
_NORMALIZATION_FIELDS = {"mean": 0, "std": 1}
_FILE_NAME, _FILE_TYPE = 0, 2
_AXIS_LABELS, _VALUE_LABELS = 2, 3


def read_metadata(
    file: TfliteFile, subgraph: int, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]
) -> tuple[dict[str, str], dict[str, Labels]]:
    """The properties, and the labels by tensor. Running needs neither, so a damaged part is left out."""
    files = dict(_zipped_texts(file.data))
    properties: list[tuple[str, str]] = []
    labels: list[tuple[str, Labels]] = []
    try:
        for key, content in dict(islice(file.metadata_buffers(), _MOST_ENTRIES)).items():
            if len(content) > MAX_BYTES:
                leave_out(key, f"it has more than {MAX_BYTES:,} bytes")
            elif key == _SCHEMA_BUFFER:
                model = _Table(bytes(content), 0)
                properties += model.texts(_MODEL_TEXTS)
                lines = {name: tuple(lines_of(text.rstrip("\r\n"))) for name, text in files.items()}
                for info, tensor in _tensors(model, subgraph, inputs, outputs):
                    properties += ((f"{info.name}.{key}", text) for key, text in _tensor_properties(tensor))
                    if found := _labels(info, tensor, lines):
                        labels.append((info.name, found))
            elif (text := bytes(content).rstrip(b"\0").decode(errors="surrogateescape")).isprintable():
                properties.append((key, text))
    except MALFORMED:
        leave_out(_SCHEMA_BUFFER, "it is damaged, or has too long a text")
    return within_limit((*properties, *files.items())), within_limit(labels)


class _Table:
    """A flatbuffer's table, whose fields are read by position."""

    def __init__(self, data: bytes, reference: int) -> None:
        self._table = table.Table(data, table.Table(data, 0).Indirect(reference))

    def texts(self, fields: Mapping[str, int]) -> Iterator[tuple[str, str]]:
        return ((key, text) for key, field in fields.items() if (text := self.text(field)))

    def text(self, field: int) -> str:
        offset = self._offset(field)
        stored = self._table.String(self._table.Pos + offset) if offset else b""
        if len(stored) > _MOST_TEXT_BYTES:
            raise ValueError("a text is too long")
        return str(stored, "utf-8", "replace")

    def byte(self, field: int) -> int:
        offset = self._offset(field)
        return int(self._table.Bytes[self._table.Pos + offset]) if offset else 0

    def floats(self, field: int) -> list[float]:
        offset = self._offset(field)
        values = self._table.GetVectorAsNumpy(number_types.Float32Flags, offset) if offset else ()
        return [float(str(value)) for value in values[:_MOST_ENTRIES]]  # the shortest digits of a float32

    def child(self, field: int) -> "_Table":
        return _Table(self._table.Bytes, self._table.Pos + self._offset(field))

    def children(self, field: int) -> list["_Table"]:
        if not (offset := self._offset(field)):
            return []
        start, count = self._table.Vector(offset), min(self._table.VectorLen(offset), _MOST_ENTRIES)
        return [_Table(self._table.Bytes, start + 4 * index) for index in range(count)]

    def _offset(self, field: int) -> int:
        return int(self._table.Offset(4 + 2 * field))


def _tensors(
    model: _Table, subgraph: int, inputs: Sequence[TensorInfo], outputs: Sequence[TensorInfo]
) -> Iterator[tuple[TensorInfo, _Table]]:
    for described in model.children(_SUBGRAPHS)[subgraph : subgraph + 1]:
        yield from zip(inputs, described.children(_INPUTS), strict=False)
        yield from zip(outputs, described.children(_OUTPUTS), strict=False)


def _tensor_properties(tensor: _Table) -> Iterator[tuple[str, str]]:
    yield from tensor.texts(_TENSOR_TEXTS)
    units = (unit for unit in tensor.children(_PROCESS_UNITS) if unit.byte(_OPTIONS_TYPE) == _NORMALIZATION)
    for unit in islice(units, 1):
        for key, field in _NORMALIZATION_FIELDS.items():
            yield key, json.dumps(unit.child(_OPTIONS).floats(field))


def _labels(info: TensorInfo, tensor: _Table, lines: Mapping[str, Labels]) -> Labels:
    """The first file has the labels. Any others are translations."""
    listed = tensor.children(_ASSOCIATED_FILES)
    file = next((each for each in listed if each.byte(_FILE_TYPE) in (_AXIS_LABELS, _VALUE_LABELS)), None)
    if file is None:
        return ()
    labels = lines.get(file.text(_FILE_NAME), ())
    size = info.shape[-1] if info.shape else None
    if labels and file.byte(_FILE_TYPE) == _AXIS_LABELS and size not in (None, len(labels)):
        leave_out(f"{info.name}.labels", f"there are {len(labels)} of them for an axis of {size}")
        return ()
    return labels


def _zipped_texts(data: memoryview) -> Iterator[tuple[str, str]]:
    """The archive's text files, the smallest first. No more is inflated than could be served."""
    if b"PK\x05\x06" not in bytes(data[-(1 << 17) :]):  # an archive's last record, then its comment
        return
    room = MAX_BYTES
    with suppress(zipfile.BadZipFile, NotImplementedError, *MALFORMED):
        archive = zipfile.ZipFile(io.BytesIO(data[-_ARCHIVE_BYTES:]))
        members = (member for member in archive.infolist() if not member.is_dir())
        for member in sorted(members, key=lambda member: member.file_size)[:_MOST_ENTRIES]:
            if member.file_size > room:
                leave_out(member.filename, f"the files may have {MAX_BYTES:,} bytes in all")
            elif member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                leave_out(member.filename, "it is neither stored nor deflated")
            elif (text := _text(archive, member)) is not None:
                room -= member.file_size
                yield member.filename, text


def _text(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> str | None:
    try:
        with archive.open(member) as content:
            return content.read(member.file_size + 1).decode("utf-8-sig")
    except UnicodeDecodeError:
        leave_out(member.filename, "it is not UTF-8 text")
    except Exception:  # zipfile passes on whatever zlib and its own parser raise
        leave_out(member.filename, "it is damaged")
    return None
