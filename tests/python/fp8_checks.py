"""FP8 training as plain PyTorch, and what lets the tests run it on each device."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from tiny_models import relative_error

import treadle
from treadle._torch import fp8

# A model of whole tiles, whose products also add the residual. The others are all padding.
WHOLE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
WIDE_HEADS = {**WHOLE, "head_dim": 128}
# One in which attention is ours on each device, whatever the processor.
DTYPE_OF_ATTENTION = {"cpu": torch.float32, "cuda": torch.bfloat16}


def allow_fp8(device):
    """A policy under which FP8 runs there. On a GPU that is the default one."""
    if device == "cpu":
        return treadle.policy(per_op={"linear_fp8": "native"})
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    return treadle.policy()


def rounded(x, block_rows=1):
    """The matrix after a trip through FP8, in float64."""
    rows, width = x.shape
    whole = F.pad(x.float(), (0, -width % 128, 0, -rows % 128))
    blocks = whole.view(len(whole) // block_rows, block_rows, -1, 128)
    # 16-bit values often lie halfway between two of FP8, so this divides as the device's cast does.
    scales = blocks.abs().amax((1, 3), keepdim=True).clamp(min=1e-10) / x.new_tensor(448).float()
    stored = (blocks * scales.reciprocal() if x.is_cuda else blocks / scales).to(
        torch.float8_e4m3fn
    )
    return (stored.double() * scales).view(whole.shape)[:rows, :width]


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return (rounded(x) @ rounded(weight, 128).t()).to(x.dtype)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        grad_x = rounded(grad) @ rounded(weight, 128)
        return grad_x.to(x.dtype), (rounded(grad.t()) @ rounded(x.t(), 128).t()).to(weight.dtype)


def emulated_linear(x, weight, bias=None):
    out = _Product.apply(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], -1)
    return out if bias is None else out + bias


class _EmulatedLinear(torch.nn.Linear):
    def forward(self, x):
        return emulated_linear(x, self.weight, self.bias)


def emulate(model):
    for name, module in model.named_modules():
        if name.endswith(("_proj", ".base_layer")) and type(module) is torch.nn.Linear:
            module.__class__ = _EmulatedLinear
    return model


def in_fp8(model):
    return treadle.patch(model, fp8=True)


def gradients(model, ids, scale=1.0, **inputs):
    model.zero_grad()
    (model.train()(ids, **{"labels": ids, **inputs}, use_cache=False).loss * scale).backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def assert_as_near_as_emulated(model, stock, ids, run=gradients, **inputs):
    """Roundings to FP8 cascade, so only the size of the error can be compared."""
    exact = gradients(copy.deepcopy(stock).float(), ids, **inputs)
    emulated = gradients(emulate(copy.deepcopy(stock).float()), ids, **inputs)
    actual = run(model, ids, **inputs)
    assert actual.keys() == exact.keys()
    for name, gradient in exact.items():
        # A key's bias has no effect but through the rotation, so its gradient is mostly noise.
        if not name.endswith("k_proj.bias"):
            allowed = 2 * relative_error(emulated[name], gradient)
            assert relative_error(actual[name], gradient) <= allowed < 1, name
        assert actual[name].dtype == model.get_parameter(name).dtype


@contextlib.contextmanager
def recorded_casts():
    """Gives the first matrix of each pass that only casts."""
    cast, matrices = fp8._CAST, []

    def record(x, *args, **kwargs):
        matrices.append(x)
        cast(x, *args, **kwargs)

    with mock.patch.object(fp8, "_CAST", record):
        yield matrices


def assert_equal(actual, expected):
    assert expected and actual.keys() == expected.keys()
    assert [name for name in expected if not torch.equal(actual[name], expected[name])] == []
