"""The copies of lengths on the host, which an NPU needs and the other devices only check."""

import pytest
import torch

import treadle


def int32(*values):
    return torch.tensor(values, dtype=torch.int32)


def packed(device, **copies):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(3, 5, 2, 8, generator=generator).to(device).requires_grad_()
    starts = {"query_starts": int32(0, 2, 5).to(device), "key_starts": int32(0, 3, 5).to(device)}
    out = treadle.attention(*inputs, causal=True, **starts, **copies)
    return out, *torch.autograd.grad(out.square().sum(), inputs)


def paged(device, **copies):
    cache = torch.arange(32.0, device=device).sin().reshape(2, 2, 1, 8)
    table, lengths, starts = (
        x.to(device) for x in (int32(1, 0)[:, None], int32(2, 1), int32(0, 2, 3))
    )
    query = torch.ones(3, 2, 8, device=device)
    return (
        treadle.paged_attention(query, cache, cache, table, lengths, query_starts=starts, **copies),
    )


def decoding(device, **copies):
    caches = torch.arange(96.0, device=device).sin().reshape(2, 2, 1, 3, 8)
    tokens = torch.ones(3, 2, 1, 8, device=device)
    return treadle.decode_attention(*tokens, *caches, int32(2, 1).to(device), **copies), caches


COPIES = [
    (packed, "host_query_starts", (0, 2, 5)),
    (packed, "host_key_starts", (0, 3, 5)),
    (paged, "host_lengths", (2, 1)),
    (paged, "host_query_starts", (0, 2, 3)),
    (decoding, "host_lengths", (2, 1)),
]


@pytest.mark.parametrize(("call", "name", "values"), COPIES)
def test_a_copy_changes_no_result(device, call, name, values):
    torch.testing.assert_close(call(device, **{name: int32(*values)}), call(device), rtol=0, atol=0)


@pytest.mark.parametrize(("call", "name", "values"), COPIES)
def test_a_bad_copy_is_rejected(device, call, name, values):
    with pytest.raises(ValueError, match=f"{name} holds 9 at index {len(values) - 1}"):
        call(device, **{name: int32(*values[:-1], 9)})
    with pytest.raises(ValueError, match=f"{name} has shape"):
        call(device, **{name: int32(*values[1:])})
    with pytest.raises(TypeError, match=f"{name} has dtype int64"):
        call(device, **{name: torch.tensor(values)})


@pytest.mark.parametrize(("call", "name", "values"), COPIES)
def test_on_the_cpu_a_copy_must_be_equal(call, name, values):
    with pytest.raises(ValueError, match=f"expected {values[1]} as {name.removeprefix('host_')}"):
        call("cpu", **{name: int32(values[0], values[1] - 1, *values[2:])})


def test_a_copy_needs_its_original():
    x = torch.ones(1, 2, 1, 8)
    with pytest.raises(ValueError, match="host_query_starts is given without query_starts"):
        treadle.attention(x, x, x, host_query_starts=int32(0, 2))


@pytest.mark.parametrize(("call", "name", "values"), COPIES)
def test_a_traced_call_takes_a_copy_from_another_device(call, name, values):
    shapes = [result.shape for result in call("meta", **{name: int32(*values)})]
    assert shapes == [result.shape for result in call("cpu")]
