"""Translations of non-maximum suppression. Outputs have a fixed size, and their unused rows are zero."""

from typing import Any

import numpy as np
from flatbuffers import flexbuffers

from clinfer_server.formats.tflite.builder import Builder, Value, int64
from clinfer_server.formats.tflite.call import TfliteCall, Translation

_LARGEST_OPTIONS = 4096
_LOWEST = np.float32(-np.inf)


def _detection_post_process(call: TfliteCall) -> list[Value]:
    b, options = call.b, _options(call)
    limit, classes = int(options["max_detections"]), int(options["num_classes"])
    boxes = _decoded_boxes(call, options)
    # The background's scores come first, if there are any.
    scores = b.slice(b.reshape(call[1], b.vector([-1, call.sizes(1)[2]])), 1, -classes, classes + 1)

    def suppress(class_scores: Value, most: int) -> Value:
        # TFLite keeps a score that equals the threshold, and ONNX does not.
        threshold = np.nextafter(np.array([options["nms_score_threshold"]], np.float32), _LOWEST)
        overlap = np.array([options["nms_iou_threshold"]], np.float32)
        return _survivors(b, boxes, b.transpose(class_scores, (1, 0)), int64([most]), overlap, threshold)

    if options.get("use_regular_nms"):
        pairs = suppress(scores, int(options.get("detections_per_class", 100)))
        found_scores = b.op("GatherND", b.transpose(scores, (1, 0)), pairs)
        count = b.op("Min", b.op("Shape", found_scores), int64([limit]))
        # ONNX Runtime 1.30 crashes on a TopK of nothing, so there is always one score that cannot win.
        candidates = b.op("Concat", found_scores, np.array([_LOWEST]), axis=0)
        found_scores, best = b.multi_op("TopK", candidates, count, outputs=2)
        labels, anchors = (b.op("Gather", _column(b, pairs, index), best) for index in (0, 1))
        found_boxes = b.op("Gather", boxes, anchors)
        rows = limit * int(options["max_classes_per_detection"])
    else:
        # Each box competes with its best score, and is reported once for each of its best classes.
        per_box = int(options["max_classes_per_detection"])
        if per_box > classes:
            call.refuse("more classes for each detection than there are classes")
        top = b.multi_op("TopK", scores, int64([per_box]), outputs=2)
        anchors = _column(b, suppress(b.slice(top[0], 1, 0, 1), limit), 1)
        count, rows = b.op("Shape", anchors), limit * per_box
        found_scores, labels = (b.op("Gather", each, anchors) for each in top)
        found_boxes = b.op("Tile", b.op("Gather", boxes, anchors), int64([1, per_box]))
    return [
        _filled(b, found_boxes, int64([1, rows, 4])),
        _filled(b, b.cast(labels, np.float32), int64([1, rows])),
        _filled(b, found_scores, int64([1, rows])),
        b.cast(count, np.float32),
    ]


def _options(call: TfliteCall) -> dict[str, Any]:
    stored = flexbuffers.GetRoot(bytes(call.operator.custom_options[:_LARGEST_OPTIONS])).AsMap
    keys = (stored.Keys[index].AsKey for index in range(len(stored)))
    return {key: stored[key].AsFloat for key in keys if stored[key].IsNumeric or stored[key].IsBool}


def _decoded_boxes(call: TfliteCall, options: dict[str, Any]) -> Value:
    """[anchors, 4] of top, left, bottom and right, from offsets to each anchor's centre and size."""
    b = call.b
    encoded = b.slice(b.reshape(call[0], b.vector([-1, call.sizes(0)[2]])), 1, 0, 4)
    offsets = b.op("Div", encoded, np.array([options[f"{name}_scale"] for name in "yxhw"], np.float32))
    anchor_centre, anchor_size = b.slice(call[2], 1, 0, 2), b.slice(call[2], 1, 2, 4)
    centre = b.op("Add", b.op("Mul", b.slice(offsets, 1, 0, 2), anchor_size), anchor_centre)
    size = b.op("Mul", b.op("Exp", b.slice(offsets, 1, 2, 4)), anchor_size)
    half = b.op("Mul", size, np.array(0.5, np.float32))
    return b.op("Concat", b.op("Sub", centre, half), b.op("Add", centre, half), axis=1)


def _non_max_suppression(call: TfliteCall) -> list[Value]:
    b, has_scores = call.b, call.has(5)
    if has_scores and not (isinstance(call[5], np.ndarray) and not np.any(call.values[5])):
        call.refuse("soft suppression")
    most, thresholds = call.vector(2), (b.reshape(call[index], [1]) for index in (3, 4))
    kept = _column(b, _survivors(b, call[0], b.reshape(call[1], [1, -1]), most, *thresholds), 1)
    scores = [_filled(b, b.op("Gather", call[1], kept), most)] if has_scores else []
    count = b.reshape(b.op("Shape", kept), [])
    return [b.cast(_filled(b, kept, most), np.int32), *scores, b.cast(count, np.int32)]


def _survivors(b: Builder, boxes: Value, scores: Value, *limits: Value) -> Value:
    """[found, 2] of class and box, for boxes of [count, 4] and scores of [classes, count]."""
    batched = (b.op("Unsqueeze", value, int64([0])) for value in (boxes, scores))
    return b.slice(b.op("NonMaxSuppression", *batched, *limits), 1, 1, 3)


def _column(b: Builder, matrix: Value, index: int) -> Value:
    return b.op("Gather", matrix, int64(index), axis=1)


def _filled(b: Builder, value: Value, shape: Value) -> Value:
    """The value's elements, then as many zeros as it takes to fill the shape."""
    flat = b.reshape(value, [-1])
    missing = b.op("Sub", b.op("ReduceProd", shape), b.op("Shape", flat))
    return b.reshape(b.op("Pad", flat, b.vector([0, missing])), shape)


DETECTION: dict[str, Translation] = {
    "NON_MAX_SUPPRESSION_V4": _non_max_suppression,
    "NON_MAX_SUPPRESSION_V5": _non_max_suppression,
    "custom TFLite_Detection_PostProcess": _detection_post_process,
}
