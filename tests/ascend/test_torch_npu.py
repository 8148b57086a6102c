"""An installed Ascend package on the stand-in, under an imitation of torch_npu.

It needs ASCEND_HOME_PATH to name the stand-in: see the step ascend_package of .ci/run.
"""

import ctypes
import os
import subprocess
import sys
from ctypes import byref, c_size_t, c_void_p
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import treadle

ACL = ctypes.CDLL(f"{os.environ['ASCEND_HOME_PATH']}/lib64/libascendcl.so")
ACL.StandInTakeFaults.restype = ctypes.c_char_p
TO_DEVICE, TO_HOST = 1, 2
ND, FRACTAL_NZ = 2, 29
DLPACK_EXTENSION_DEVICE = 12
capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def check(status):
    assert status == 0, ACL.StandInTakeFaults()


class NpuTensor:
    device = SimpleNamespace(type="npu")

    def __init__(self, like):
        self.shape, self.format, self.address = like.shape, ND, c_void_p()
        self._size = c_size_t(like.nbytes)
        check(ACL.aclrtMalloc(byref(self.address), self._size, 0))
        memory = (ctypes.c_char * like.nbytes).from_address(self.address.value)
        self._view = np.frombuffer(memory, like.dtype).reshape(like.shape)

    def __dlpack__(self):
        capsule = self._view.__dlpack__()
        # The type of device follows the address of the data.
        device_type = ctypes.c_int32.from_address(capsule_pointer(capsule, b"dltensor") + 8)
        device_type.value = DLPACK_EXTENSION_DEVICE
        return capsule

    def upload(self, array):
        check(ACL.aclrtMemcpy(self.address, self._size, array.ctypes, self._size, TO_DEVICE))

    def download(self):
        array = np.empty(self.shape, self._view.dtype)
        check(ACL.aclrtMemcpy(array.ctypes, self._size, self.address, self._size, TO_HOST))
        return array


class TorchNpu:
    """Like torch_npu, it holds work back in a queue until someone reads the stream."""

    def __init__(self):
        self.npu, self.queue, self.tensors, self.stream = self, [], [], c_void_p()
        check(ACL.aclrtSetDevice(0))
        check(ACL.aclrtCreateStream(byref(self.stream)))

    def tensor(self, array):
        tensor = NpuTensor(array)
        self.tensors.append(tensor)
        self.queue.append(lambda: tensor.upload(array))
        return tensor

    def get_npu_format(self, tensor):
        return tensor.format

    def current_stream(self, device):
        return self

    @property
    def npu_stream(self):
        while self.queue:
            self.queue.pop(0)()
        return self.stream.value

    def synchronize(self):
        check(ACL.aclrtSynchronizeStream(self.stream))


@pytest.fixture
def npu(monkeypatch):
    assert treadle.providers("rms_norm", "npu") == ["aclnn"]
    npu = TorchNpu()
    monkeypatch.setitem(sys.modules, "torch_npu", npu)
    monkeypatch.setattr(
        treadle._arrays, "empty", lambda like, shape, dtype: npu.tensor(np.zeros(shape, dtype))
    )
    yield npu
    for tensor in npu.tensors:
        check(ACL.aclrtFree(tensor.address))
    check(ACL.aclrtDestroyStream(npu.stream))
    assert ACL.StandInTakeFaults() == b""


def test_every_call_follows_the_queue_on_the_current_stream(npu):
    for seed in range(2):
        x = np.random.default_rng(seed).standard_normal((3, 64), np.float32)
        weight = np.linspace(1, 2, 64, dtype=np.float32)
        out = npu.tensor(np.zeros_like(x))
        treadle.rms_norm(npu.tensor(x), npu.tensor(weight), out=out)
        assert len(npu.tensors) == 4 * (seed + 1), "each call takes a workspace"
        assert not npu.queue
        assert ACL.StandInPendingTasks() > 0
        npu.synchronize()
        assert ACL.StandInPendingTasks() == 0
        expected = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight
        np.testing.assert_allclose(out.download(), expected, rtol=1e-6)


def test_a_private_format_is_refused(npu):
    x, weight = npu.tensor(np.ones((2, 32), np.float16)), npu.tensor(np.ones(32, np.float16))
    weight.format = FRACTAL_NZ
    with pytest.raises(ValueError, match="private NPU format 29"):
        treadle.rms_norm(x, weight, out=x)
    assert ACL.StandInPendingTasks() == 0


def test_the_package_holds_the_vendors_providers_alone():
    libraries = Path(treadle.__file__).parent.glob("lib/*ascend*")
    assert [path.name for path in libraries] == ["libtreadle_ascend.so"]


def test_one_command_checks_the_npu():
    command = [sys.executable, "-S", "-m", "treadle", "selftest", "--device", "ascend", "--quick"]
    output = subprocess.check_output(command, text=True)
    assert "aclnn" in output
    assert " passed, 0 failed" in output
