"""Threads, CUDA streams and graphs, and forked processes."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from every_operator import EVERY_CASE
from oracle import CASES, as_tuple, assert_equal, run_python

import treadle


def test_many_threads_and_streams_give_the_bits_of_one(device):
    calls = [(case, case.inputs(device, torch.bfloat16, True)) for case in EVERY_CASE.values()]
    # Large enough to let go of the interpreter, and to need a workspace.
    x, weight = torch.randn(256, 512, device=device), torch.randn(96, 512, device=device)

    def work():
        results = [case.results_and_gradients(inputs) for case, inputs in calls]
        results += [treadle.linear(treadle.rms_norm(x, weight[i]), weight) for i in range(8)]
        return results

    def on_its_own_stream(_):
        stream = torch.cuda.Stream() if device == "cuda" else None
        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
            return work()

    expected = work()
    torch.get_device_module(device).synchronize()
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(on_its_own_stream, range(6)))
    torch.get_device_module(device).synchronize()
    assert_equal(results, [expected] * 6)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_a_graph_replays_forward_and_backward_on_new_values(name):
    case, graph = CASES[name], torch.cuda.CUDAGraph()

    def step(inputs):
        results = [r for r in as_tuple(case.function(*inputs)) if r.requires_grad]
        variables = [tensor for tensor in inputs if tensor.requires_grad]
        return *results, *torch.autograd.grad(results, variables, [r.detach() for r in results])

    new, captured = (case.inputs("cuda", torch.bfloat16, True) for _ in range(2))
    expected = step(new)
    with torch.cuda.graph(graph):  # On a stream that no call has seen.
        results = step(captured)
    with torch.no_grad():
        for tensor, value in zip(captured, new, strict=True):
            tensor.copy_(value)
    graph.replay()
    assert_equal(results, expected)


@pytest.mark.gpu
def test_one_graph_decodes_every_step():
    def decode(x, keys, values, lengths, table):
        heads = treadle.embedding(treadle.argmax(x), table).view(2, 4, 16)
        new = heads[:, :2], heads[:, 2:]
        x.copy_(treadle.decode_attention(heads, *new, keys, values, lengths).flatten(1))
        lengths += 1

    shapes = [(2, 64), (2, 2, 9, 16), (2, 2, 9, 16)]
    eager = [torch.randn(shape, device="cuda") for shape in shapes]
    eager += [torch.tensor([0, 3], dtype=torch.int32).cuda(), torch.randn(64, 64).cuda()]
    captured, graph = [tensor.clone() for tensor in eager], torch.cuda.CUDAGraph()
    for _ in range(5):
        decode(*eager)
    with torch.cuda.graph(graph):
        decode(*captured)
    for _ in range(5):
        graph.replay()
    assert_equal(captured, eager)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 8, 2048])
def test_a_kernel_sees_what_the_one_before_it_wrote(rows):
    """In a graph our kernels overlap, and each here writes a weight, table or input of the next."""
    start = [torch.randn(shape).to("cuda", torch.bfloat16) for shape in [(rows, 256), (256, 256)]]
    positions = torch.arange(rows, device="cuda") % 256

    def chain(x, matrix, wait):
        weight, residual = matrix[0].clone(), torch.zeros_like(x)
        for _ in range(20):
            wait(treadle.rms_norm(x[0], None, out=weight))
            wait(treadle.add_rms_norm(x, residual, weight, out=x, residual_out=residual))
            wait(treadle.rms_norm(matrix, weight, 4096.0, weight_offset=64.0, out=matrix))
            wait(treadle.rotary_embedding(positions, x, None, 256, matrix))
            wait(treadle.rms_norm(matrix, None, out=matrix))
            wait(product := treadle.linear(x, matrix))
            wait(treadle.rms_norm(product, None, out=product))
            wait(treadle.swiglu(product, x, out=residual))
            wait(treadle.rms_norm(product, None, out=x))
        return x, residual

    expected = chain(*(tensor.clone() for tensor in start), lambda _: torch.cuda.synchronize())
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = chain(*(tensor.clone() for tensor in start), lambda _: None)
    for _ in range(3):
        graph.replay()
        assert_equal(results, expected)


@pytest.mark.gpu
def test_tensors_on_another_gpu_than_the_current_one():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    for case in CASES.values():
        inputs = case.inputs("cuda:1", requires_grad=True)
        results = case.results_and_gradients(inputs)
        assert torch.cuda.current_device() == 0
        with torch.cuda.device(1):
            assert_equal(results, case.results_and_gradients(inputs))


FORK = """
import os, signal, sys

def in_a_child(function):
    if os.fork() == 0:
        signal.alarm(120)  # Ends a hang.
        print(function(), flush=True)
        os._exit(0)
    os.wait()
"""


def test_a_child_works_after_the_parent_has_used_its_threads():
    code = """
import numpy, treadle

x = numpy.ones((512, 512), "float32")
work = lambda: treadle.linear(treadle.rms_norm(x, None, 0.0), x).min()
work()
in_a_child(work)
"""
    assert run_python(FORK + code) == "512.0"


@pytest.mark.gpu
def test_a_child_can_use_the_gpu_after_the_parent_has_used_the_cpu():
    code = """
import torch, treadle, treadle.nn, treadle.optim

norm = treadle.patch(torch.nn.RMSNorm(4, 0.0))
norm(torch.ones(4))
treadle.set_policy(prefer="native")
in_a_child(lambda: norm.cuda()(torch.full((4,), 2.0, device="cuda")).tolist())
"""
    assert run_python(FORK + code) == "[1.0, 1.0, 1.0, 1.0]"
