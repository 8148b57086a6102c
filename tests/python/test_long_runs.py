"""Calls of ever-changing shapes leave host and device memory flat."""

import contextlib
import ctypes
import functools
import gc
import mmap
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from every_operator import EVERY_CASE
from oracle import as_tuple, assert_equal

import treadle

MIB = 2**20
MOST_OBJECTS = 300


class MallocInfo(ctypes.Structure):
    _fields_ = (
        ("before", ctypes.c_size_t * 7),
        ("in_use", ctypes.c_size_t),
        ("after", ctypes.c_size_t * 2),
    )


def bytes_in_use():
    """What malloc has handed out, and the resident pages outside its heap.

    The heap's own pages depend on earlier tests: a leak can hide in their holes, and a bounded
    cache of blocks of many sizes makes new holes, 15 MB of them in oneDNN's case.
    """
    mallinfo2 = getattr(ctypes.CDLL(None), "mallinfo2", None) or pytest.skip("needs glibc 2.33")
    mallinfo2.restype = MallocInfo
    gc.collect()
    # It holds up to 4096 names that extensions have looked up.
    getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
    total, in_heap = mallinfo2().in_use, False
    with Path("/proc/self/smaps").open() as lines:
        for first, *rest in map(str.split, lines):
            if not first.endswith(":"):
                in_heap = rest[-1] == "[heap]"
            elif first == "Anonymous:" and not in_heap:
                total += int(rest[0]) * 1024
    return total


def assert_flat(step, count, device, warm_up=None):
    """Runs `count` steps after some, by default a tenth as many, to fill the bounded caches."""
    warm_up = warm_up or count // 10

    def run(steps):
        for index in steps:
            step(index)
        torch.get_device_module(device).synchronize()
        return bytes_in_use(), sys.getallocatedblocks(), torch.cuda.memory_allocated()

    before, after = run(range(warm_up)), run(range(warm_up, warm_up + count))
    host, objects, on_device = (new - old for old, new in zip(before, after, strict=True))
    assert host < 4 * MIB, "host memory grew"
    assert objects < MOST_OBJECTS and on_device <= 0


@pytest.mark.parametrize(
    "allocate", [bytearray, functools.partial(mmap.mmap, -1, flags=mmap.MAP_PRIVATE)]
)
def test_a_leak_is_noticed(allocate):
    leaked = []

    def leak(_):
        leaked.append(allocate(2**16))
        leaked[-1][:] = bytes(2**16)

    with pytest.raises(AssertionError, match="host memory"):
        assert_flat(leak, 100, "cpu")


def test_a_million_calls(device):
    buffer = torch.ones(3, 8, 64, device=device)
    views = [buffer[:, :rows, :width].unbind() for rows in range(1, 9) for width in range(2, 65)]
    views = [(x, gate, out, gate[0]) for x, gate, out in views]

    def four_calls(index):
        x, gate, out, weight = views[index % len(views)]
        treadle.rms_norm(x, weight, 1 / (index + 1), out=out)
        treadle.swiglu(x, gate, out=out)
        treadle.add_rms_norm(x, out, weight, residual_out=out)
        treadle.linear(x, gate)

    treadle.reset_call_counts()
    assert_flat(four_calls, 250_000, device)
    assert sum(treadle.call_counts().values()) >= 1_000_000


def test_every_operator_keeps_its_memory_and_its_bits(device):
    cases = [case for name, case in EVERY_CASE.items() if "-" not in name]
    calls = [(case, case.inputs(device, torch.bfloat16, True)) for case in cases]
    first = [case.results_and_gradients(inputs) for case, inputs in calls]

    def one_call_of_each(_):
        for case, inputs in calls:
            results = as_tuple(case.function(*[each.clone() for each in inputs]))
            if roots := [each for each in results if each.requires_grad]:
                torch.autograd.grad(roots, [each for each in inputs if each.requires_grad], roots)

    # One object that an operator leaves at each call is then too many.
    assert_flat(one_call_of_each, MOST_OBJECTS + 50, device)
    assert_equal([case.results_and_gradients(inputs) for case, inputs in calls], first)


def test_training_steps(device):
    weight = torch.nn.Parameter(torch.randn(16, 32, device=device))
    optimizer = treadle.optim.AdamW([weight])
    rows, target = torch.randn(50, 32, device=device), torch.zeros(50, device=device).long()

    def step(index):
        count = 1 + index % 50
        with treadle.policy(prefer="native"):
            hidden = treadle.rms_norm(rows[:count], weight[0])
            treadle.linear_cross_entropy(hidden, weight, target[:count]).backward()
        optimizer.step()
        optimizer.zero_grad()

    assert_flat(step, 1500, device)


def test_the_vendors_plans_are_bounded(device):
    vendor = "onednn" if device == "cpu" else "cublas"
    if vendor not in treadle.providers("linear", device):
        pytest.skip(f"needs {vendor}")
    x = torch.ones(256, 8, device=device)

    def new_shape(index):
        # Scattered, so that the warm-up meets every kernel that the vendor will load.
        rows, columns = divmod(index * 40503 % 2**16, 256)
        treadle.linear(x[: 1 + rows], x[: 1 + columns], provider=vendor)

    # cuBLASLt has a cache of its own, of 8192 shapes.
    assert_flat(new_shape, 15_000, device, warm_up=9000 if device == "cuda" else None)


def test_failed_calls_and_numpys_arrays_leave_no_references():
    x, wrong = np.ones((2, 8), "float32"), torch.ones(3)
    counts = sys.getrefcount(x), sys.getrefcount(wrong)

    def step(_):
        treadle.explain(treadle.swiglu, x, treadle.swiglu(x, x))
        for weight in (wrong, "text"):
            with contextlib.suppress(TypeError, ValueError):
                treadle.rms_norm(x, weight)

    assert_flat(step, 3000, "cpu")
    assert (sys.getrefcount(x), sys.getrefcount(wrong)) == counts
