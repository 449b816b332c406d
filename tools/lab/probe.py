"""Builds and launches kernels on a driver that computes nothing. Each line of input is one, in JSON.

It runs under the lab's own Python, perhaps emulated, so it imports nothing of the project.
"""

import json
import os
import sys

import pyopencl as cl

ANSWER = "answer: "
_INFO = cl.kernel_work_group_info


def _launched(queue, kernel, sizes, pending):
    """The first size of work-group that the driver accepts, or 0. Nothing completes, so nothing is freed."""
    for size in sizes:
        try:
            pending.append((kernel, cl.enqueue_nd_range_kernel(queue, kernel, (size,), (size,))))
        except cl.Error:
            continue
        return size
    return 0


def _probe(queue, pending, *, source, name, tensors, packs, sizes):
    device = queue.device
    rounds_correctly = device.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    options = b"-cl-std=CL1.2 -w" + b" -cl-fp32-correctly-rounded-divide-sqrt" * bool(rounds_correctly)
    program = cl._cl._Program(queue.context, source)
    try:
        program._build(options, None)
        kernel = cl._cl.Kernel(program, name)
    except cl.Error as error:
        return {"error": program.get_build_info(device, cl.program_build_info.LOG) or str(error)}
    most, local, private = (
        kernel.get_work_group_info(each, device)
        for each in (_INFO.WORK_GROUP_SIZE, _INFO.LOCAL_MEM_SIZE, _INFO.PRIVATE_MEM_SIZE)
    )
    for position in range(tensors + packs):
        kernel.set_arg(position, None if position < tensors else bytes(64))
    return {
        "max_group_size": most,
        "free_local_bytes": device.local_mem_size - local,
        "spilled_bytes": private,
        "launched_with": _launched(queue, kernel, [size for size in sizes if size <= most], pending),
    }


def main():
    queue, pending = cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[:1])), []
    print(f"\n{ANSWER}{json.dumps({'device': queue.device.name})}", flush=True)
    for line in sys.stdin:
        print(f"\n{ANSWER}{json.dumps(_probe(queue, pending, **json.loads(line)))}", flush=True)
    os._exit(0)  # releasing the queue would wait for ever


if __name__ == "__main__":
    main()
