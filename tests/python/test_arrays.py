"""NumPy's and CuPy's arrays, and those of any other framework with DLPack."""

import ctypes

import numpy as np
import pytest
import torch
from oracle import CASES, as_tuple, run_python

import treadle

# The others make torch tensors, or take nothing else.
ANY_FRAMEWORK = [name for name in CASES if name != "rotary_embedding" and "projection" not in name]


@pytest.fixture
def framework(device):
    return np if device == "cpu" else pytest.importorskip("cupy")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", ANY_FRAMEWORK)
def test_results_are_of_the_callers_type_and_equal_torchs(name, dtype, framework, device):
    tensors = CASES[name].inputs(device, dtype)
    arrays = [framework.asarray(tensor.cpu().numpy()) for tensor in tensors]
    results, expected = (as_tuple(CASES[name].function(*inputs)) for inputs in (arrays, tensors))
    for result, wanted in zip(results, expected, strict=True):
        assert type(result) is framework.ndarray
        torch.testing.assert_close(torch.from_dlpack(result), wanted, rtol=0, atol=0)


def test_negative_and_zero_strides(framework):
    x = framework.arange(24, dtype="float32").reshape(3, 8)[::-1, ::-2]
    gate = framework.broadcast_to(framework.arange(4, dtype="float32"), (3, 4))
    buffer = framework.zeros((3, 4), "float32")
    treadle.swiglu(x, gate, out=buffer[::-1])
    assert framework.allclose(buffer[::-1], x * gate / (1 + framework.exp(-gate)))
    assert framework.allclose(treadle.linear(x, gate), x @ gate.T)


def test_a_negative_stride_that_was_exported_without_its_sign():
    """CuPy 14 exports a stride of -4 bytes as (2**64 - 4) / 4 elements."""

    class Unsigned:
        def __dlpack__(self):
            capsule = x.__dlpack__()
            get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
            tensor = get_pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
            strides = ctypes.POINTER(ctypes.c_int64).from_address(tensor + 32)
            assert strides[0] == -1
            strides[0] = 2**62 - 1
            return capsule

    x = np.arange(4, dtype="float32")[::-1]
    assert treadle.argmax(Unsigned(), out=np.ones((), "int64")) == 0


def test_the_serving_operators(framework):
    table = framework.eye(4, dtype="float16")
    rows = treadle.embedding(framework.asarray([2, 0], "int32"), table)
    assert treadle.argmax(rows).tolist() == [2, 0]
    with pytest.raises(TypeError, match="cannot hold float8"):
        treadle.rms_norm_fp8(rows, None)


def test_arrays_that_cannot_be_used():
    x = np.ones(8, "float32")
    with pytest.raises(ValueError, match="out is read-only"):
        treadle.swiglu(x, x, out=np.broadcast_to(np.zeros_like(x), 8))
    with pytest.raises(TypeError, match="x has dtype float64"):
        treadle.swiglu(np.ones(8), x)
    with pytest.raises(TypeError, match="x is a numpy.ndarray that does not export"):
        treadle.swiglu(x.astype(x.dtype.newbyteorder()), x)
    with pytest.raises(ValueError, match="expected a multiple of its element's 4 bytes"):
        treadle.swiglu(np.zeros(33, "uint8")[1:].view("float32"), x)


def test_another_framework_gives_its_outputs():
    class Foreign:
        def __init__(self, array):
            self.__dlpack__ = lambda: array.__dlpack__()

    x, out = np.full(4, 2, "float32"), np.zeros(4, "float32")
    treadle.rms_norm(Foreign(x), None, 0.0, out=Foreign(out))
    assert out.tolist() == [1] * 4
    with pytest.raises(TypeError, match="rms_norm: cannot allocate out beside a Foreign"):
        treadle.rms_norm(Foreign(x), None)


def test_numpy_needs_no_torch():
    output = run_python("""
        import sys
        sys.modules["torch"] = None
        import numpy, treadle

        x = numpy.full((2, 4), 2, "float32")
        loss = treadle.linear_cross_entropy(x, x, numpy.array([0, 1]))
        print(treadle.rms_norm(x, None, 0.0)[0].tolist(), treadle.linear(x, x)[0, 0], f"{loss:.4f}")
    """)
    assert output == "[1.0, 1.0, 1.0, 1.0] 16.0 0.6931"


@pytest.mark.gpu
def test_cupys_current_stream_is_used():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True) as stream:
        x, out = cupy.full(64, 2, "float32"), cupy.zeros(64, "float32")
        treadle.rms_norm(x, None)
        stream.begin_capture()
        treadle.rms_norm(x, None, 0.0, out=out)
        graph = stream.end_capture()
        assert not out.any()
        graph.launch()
        assert out.tolist() == [1] * 64
