"""Imported memory as a program sees it."""

import mmap

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import clinfer
from tests.runtime.models import FILTERED, IMAGE, convolution, event_names, parse, scale, shared
from tests.servers import wait_until

UNWRITTEN = np.full_like(FILTERED, -10)
IMPORTED_RUN = ["Convolution2dWorkload", "SyncMemGeneric"]
COPIED_RUN = ["CopyMemGeneric", "Convolution2dWorkload", "CopyMemGeneric"]


@pytest.fixture
def conv(runtime):
    return runtime.load_network(convolution(), name="imports-conv")


@pytest.fixture
def double(runtime):
    return runtime.load_network(scale(), name="imports-double")


def test_import_then_copy(runtime, conv):
    result = shared(runtime, UNWRITTEN)
    ins, outs = conv.import_inputs({"x": shared(runtime, IMAGE)}), conv.import_outputs({"y": result})
    assert (ins["x"].zero_copy, ins["x"].reason, outs["y"].zero_copy) == (True, "", True)

    def imported_then_plain():
        assert conv.run(ins, outs) == {}
        assert_array_equal(result.array, FILTERED)
        assert_array_equal(conv.run({"x": IMAGE})["y"], FILTERED)

    assert event_names(conv, imported_then_plain) == IMPORTED_RUN + COPIED_RUN


def test_copy_then_import(conv):
    io = conv.bind()
    io.inputs["x"][...] = IMAGE
    for _ in range(2):
        plain, io.outputs["y"][...] = UNWRITTEN.copy(), UNWRITTEN
        assert event_names(conv, lambda: conv.run({"x": IMAGE}, {"y": plain})) == COPIED_RUN  # noqa: B023
        assert event_names(conv, io.run) == IMPORTED_RUN
        assert_array_equal(plain, FILTERED)
        assert_array_equal(io.outputs["y"], FILTERED)


def test_switching_compiles_and_allocates_nothing(in_process):
    def spent():
        now = in_process.statistics()
        return now.cache_hits, now.cache_misses, {n.name: n.device_bytes for n in now.networks}["switch"]

    conv = in_process.load_network(convolution(), name="switch")
    io = conv.bind()
    wait_for_compiler(in_process)
    before = spent()
    for _ in range(3):
        io.run()
        conv.run({"x": IMAGE})
    wait_for_compiler(in_process)
    assert spent() == before
    assert before[2] > 0


def wait_for_compiler(runtime):
    wait_until(lambda: not runtime.statistics().specialising)


@pytest.mark.parametrize("offset", [1, 4])
def test_misaligned_memory_is_copied_and_says_why(runtime, conv, offset):
    result = shared(runtime, UNWRITTEN, offset)
    ins, outs = conv.import_inputs({"x": shared(runtime, IMAGE, offset)}), conv.import_outputs({"y": result})
    for imported in (ins["x"], outs["y"]):
        assert not imported.zero_copy
        assert "align" in imported.reason
    assert event_names(conv, lambda: conv.run(ins, outs)) == COPIED_RUN
    assert_array_equal(result.array, FILTERED)


def test_a_ring_of_slices_leaves_the_bytes_between_them_alone(runtime, conv):
    page, slots = mmap.PAGESIZE, 4
    memory = runtime.shared_memory(2 * slots * page)
    pages = memory.tensor((2 * slots, page), "uint8").array
    pages[...] = 0xA5
    tensors = [memory.tensor(IMAGE.shape, "float32", slot * page) for slot in range(2 * slots)]
    ins = [conv.import_inputs({"x": tensor}) for tensor in tensors[:slots]]
    outs = [conv.import_outputs({"y": tensor}) for tensor in tensors[slots:]]
    for slot in range(slots):
        tensors[slot].array[...] = IMAGE * slot
    for slot in range(slots):
        conv.run(ins[slot], outs[slot])
    for slot in range(slots):
        assert_array_equal(tensors[slots + slot].array, FILTERED * slot)
    assert (pages[:, IMAGE.nbytes :] == 0xA5).all()


def test_an_id_works_only_for_its_own_tensor_and_until_it_is_cleared(runtime, conv):
    ins = conv.import_inputs({"x": shared(runtime, IMAGE)})
    with pytest.raises(clinfer.InvalidArgumentError, match=r"for output 'y' .* got one for input 'x'"):
        conv.run({"x": IMAGE}, {"y": ins["x"]})
    with pytest.raises(clinfer.NotFoundError):
        conv.clear_imported(clinfer.Import("0" * 32, zero_copy=True))
    assert_array_equal(conv.run(ins)["y"], FILTERED)

    conv.clear_imported(ins)
    with pytest.raises(clinfer.NotFoundError, match="import the memory again"):
        conv.run(ins)
    with pytest.raises(clinfer.NotFoundError):
        conv.clear_imported(ins)


def test_unloading_clears_imports_but_views_stay_readable(runtime, conv):
    io = conv.bind()
    io.inputs["x"][...] = IMAGE
    view = io.run()["y"]
    conv.unload()
    runtime.load_network(convolution(), name=conv.name)
    with pytest.raises(clinfer.NotFoundError, match="import"):
        io.run()
    del io
    assert_array_equal(view, FILTERED)


def test_a_shared_tensor_is_imported_on_the_fly(runtime, conv):
    image, result = shared(runtime, IMAGE), shared(runtime, UNWRITTEN)
    assert event_names(conv, lambda: conv.run({"x": image}, {"y": result})) == IMPORTED_RUN
    assert_array_equal(result.array, FILTERED)


@pytest.mark.parametrize("imported", [False, True])
def test_outputs_that_are_an_input_a_constant_or_read_again(runtime, imported):
    model = parse(
        """g (float[3] x) => (float[3] x, float[3] wired, float[2] fixed, float[3] inner, float[3] last)
        <float[2] fixed = {7, 8}> {
            wired = Identity(x)
            inner = Relu(x)
            last = Add(inner, x)
        }"""
    )
    network = runtime.load_network(model, name="imports-outputs")
    expected = {"x": [-1, 2, 3], "wired": [-1, 2, 3], "fixed": [7, 8], "inner": [0, 2, 3], "last": [-1, 4, 6]}
    if imported:
        io = network.bind()
        io.inputs["x"][...] = expected["x"]
        results = io.run()
    else:
        results = network.run({"x": expected["x"]})
    assert {name: array.tolist() for name, array in results.items()} == expected


def test_rewritten_memory_is_never_stale(conv):
    io = conv.bind()
    for step in range(1000):
        io.inputs["x"][...] = IMAGE * step
        assert (io.run()["y"] == FILTERED * step).all()
        assert (conv.run({"x": IMAGE * -step})["y"] == FILTERED * -step).all()


@pytest.mark.parametrize("shift", [0, 4, mmap.PAGESIZE])
@pytest.mark.parametrize("backend", ["opencl", "cpu"])
def test_an_output_may_overlap_the_input(runtime, shift, backend):
    network = runtime.load_network(scale(), name="imports-overlap", backends=[backend])
    values = np.arange(4 * mmap.PAGESIZE, dtype="float32").reshape(4, -1)
    source = runtime.shared_memory(values.nbytes + shift).tensor(values.shape, "float32")
    result = source.memory.tensor(values.shape, "float32", shift)
    source.array[...] = values
    network.run(network.import_inputs({"x": source}), network.import_outputs({"y": result}))
    assert_array_equal(result.array, values * 2)


def test_a_convolution_onto_its_own_input_is_right(runtime, conv):
    tensor = shared(runtime, IMAGE)
    conv.run({"x": tensor}, {"y": tensor})
    assert_array_equal(tensor.array, FILTERED)


def test_outputs_that_overlap_are_refused(runtime):
    model = parse("g (float[3] x) => (float[3] a, float[3] b) { a = Relu(x) b = Neg(x) }")
    network = runtime.load_network(model, name="imports-two", backends=["cpu"])
    memory = runtime.shared_memory(24)
    with pytest.raises(clinfer.InvalidArgumentError, match=r"outputs '[ab]' and '[ab]' overlap"):
        network.run({"x": [1, 2, 3]}, {"a": memory.tensor([3], "f4"), "b": memory.tensor([3], "f4", 8)})


def test_memory_of_the_wrong_type_or_shape_is_refused(runtime, double):
    with pytest.raises(clinfer.InvalidArgumentError, match="expected type float32, got int32"):
        double.import_inputs({"x": runtime.shared_tensor((1, 2), "int32")})
    small = runtime.shared_tensor((1, 2), "float32")
    with pytest.raises(clinfer.InvalidArgumentError, match=r"expected shape \(2, 2\).* \(1, 2\)"):
        double.run({"x": np.ones((2, 2), "float32")}, double.import_outputs({"y": small}))
    assert not small.array.any()


def test_numpy_arrays_are_imported_in_process(in_process):
    conv = in_process.load_network(convolution(), name="imports-numpy")
    image, result = (np.ndarray(IMAGE.shape, "float32", mmap.mmap(-1, IMAGE.nbytes)) for _ in range(2))
    ins, outs = conv.import_inputs({"x": image}), conv.import_outputs({"y": result})
    image[...] = IMAGE
    assert event_names(conv, lambda: conv.run(ins, outs)) == IMPORTED_RUN
    assert_array_equal(result, FILTERED)

    with pytest.raises(clinfer.InvalidArgumentError, match="C order"):
        conv.import_inputs({"x": np.asfortranarray(IMAGE)})
    result.flags.writeable = False
    with pytest.raises(clinfer.InvalidArgumentError, match="read-only"):
        conv.import_outputs({"y": result})
