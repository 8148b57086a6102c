"""The operators as torch.ops.treadle.*."""

import inspect

import pytest
import torch
from oracle import CASES, as_tuple, gradients, run_python
from torch._dynamo.testing import AotEagerAndRecordGraphs
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import treadle
from treadle.bench.cases import DIFFERENTIABLE

# One case of each operator.
PLAIN = [name for name in CASES if "-" not in name] + ["gated_projection-gelu_tanh"]

pytestmark = pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, fullgraph=True, backend=backend, **options)


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "treadle":
            self.calls.append((op, args))
        return op(*args, **(kwargs or {}))


def writing_forms(x, residual, qkv, positions, cache, keys, values, lengths):
    treadle.add_rms_norm(x, residual, None, out=x, residual_out=residual)
    treadle.rms_norm(x, None, out=x)
    treadle.swiglu(x, residual, out=x)
    treadle.rotary_embedding(positions, qkv[:, :16], qkv[:, 16:24], 8, cache)
    treadle.gemm(qkv[:, :2], residual, c=x, beta=1.0, out=x)
    heads = qkv.view(2, 4, 8)
    attended = treadle.decode_attention(
        heads[:, :2], heads[:, 2:3], heads[:, 3:], keys, values, lengths
    )
    new = heads[None, :, 2:3], heads[None, :, 3:]
    batched = treadle.attention(heads[None, :, :2], *new, out=x.new_empty(1, 2, 2, 8))
    pages = keys.transpose(1, 2), values.transpose(1, 2)
    treadle.write_cache(heads[:, 2:3], heads[:, 3:], *pages, positions)
    paged = treadle.paged_attention(heads[:, :2], *pages, lengths[:, None] // 4, lengths)
    q, scale = treadle.rms_norm_fp8(x, None, residual=residual, scale="block128")
    gated, _ = treadle.silu_and_mul_fp8(x)
    return (
        attended,
        batched,
        paged,
        q.float(),
        scale,
        gated.float(),
        treadle.embedding(treadle.argmax(x) % 4, cache),
        treadle.sample(x, positions, positions, top_k=3),
    )


def writing_inputs(device):
    inputs = [torch.randn(shape) for shape in [(2, 128), (2, 128), (2, 32)]]
    inputs += [
        torch.tensor([3, 1]),
        torch.randn(4, 8),
        torch.randn(2, 1, 5, 8),
        torch.randn(2, 1, 5, 8),
    ]
    return [tensor.to(device) for tensor in (*inputs, torch.tensor([4, 2], dtype=torch.int32))]


def test_every_operator_traces_forward_and_backward(device):
    inputs = {name: case.inputs(device, requires_grad=True) for name, case in CASES.items()}
    functions = {name: case.function for name, case in CASES.items()}
    backend = AotEagerAndRecordGraphs()

    def everything(inputs):
        return tuple(r for name in functions for r in as_tuple(functions[name](*inputs[name])))

    flat = [tensor for own in inputs.values() for tensor in own]
    results, expected = compiled(everything, backend)(inputs), everything(inputs)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
    torch.testing.assert_close(gradients(results, flat), gradients(expected, flat), rtol=0, atol=0)
    for name in {name.partition("-")[0] for name in CASES}:
        assert f"torch.ops.treadle.{name}.default" in backend.fw_graphs[0].code
        assert f"torch.ops.treadle.{name}_backward.default" in backend.bw_graphs[0].code


def test_writing_forms_trace(device):
    inputs = writing_inputs(device)
    copies = [tensor.clone() for tensor in inputs]
    results, expected = compiled(writing_forms)(*inputs), writing_forms(*copies)
    torch.testing.assert_close((results, inputs), (expected, copies), rtol=0, atol=0)


def layer(x, weight, projection, cos, sin, target):
    y, x = treadle.add_rms_norm(x, x.sin(), weight)
    heads = y.unflatten(-1, (2, 8)).transpose(1, 2)
    query, key = treadle.apply_rotary(heads, heads * 2, cos, sin)
    gate, up = query.transpose(1, 2).flatten(2), key.transpose(1, 2).flatten(2)
    y = treadle.nn.gated_projection(gate, up, projection)
    treadle.add_rms_norm(y, x, weight, out=y)
    return treadle.linear_cross_entropy(treadle.linear(y, projection), projection, target)


def layer_inputs(device, tokens):
    shapes = [(2, tokens, 16), (16,), (16, 16)]
    variables = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    tables = torch.randn(2, 1, tokens, 8, device=device)
    return [*variables, *(t.clone() for t in tables), torch.randint(16, (2, tokens), device=device)]


def test_one_graph_serves_any_length_under_autocast(device):
    function = compiled(layer, dynamic=True)
    for tokens, stance in ((3, "default"), (5, "fail_on_recompile")):
        inputs = layer_inputs(device, tokens)
        with torch.autocast(device, torch.bfloat16), torch.compiler.set_stance(stance):
            result, expected = function(*inputs), layer(*inputs)
        assert result == expected
        torch.testing.assert_close(gradients(result, inputs), gradients(expected, inputs))


def test_inductor(device):
    def both(inputs, written):
        return layer(*inputs), writing_forms(*written)

    inputs, written = layer_inputs(device, 3), writing_inputs(device)
    copies = [tensor.clone() for tensor in written]
    results, expected = compiled(both, "inductor")(inputs, written), both(inputs, copies)
    torch.testing.assert_close((results, written), (expected, copies))
    torch.testing.assert_close(
        gradients(results[0], inputs), gradients(expected[0], inputs), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("name", PLAIN)
def test_opcheck(name, device):
    inputs = CASES[name].inputs(device, requires_grad=True)
    with Recorder() as recorder:
        gradients(CASES[name].function(*inputs), inputs)
    (forward, arguments), (backward, backward_arguments) = recorder.calls
    torch.library.opcheck(forward, arguments)
    detached = [a.detach() if isinstance(a, torch.Tensor) else a for a in backward_arguments]
    torch.library.opcheck(backward, detached, test_utils=("test_schema", "test_faketensor"))


def test_opcheck_of_every_writing_form(device):
    x, half = torch.randn(2, 8, device=device), torch.randn(2, 4, device=device)
    adam_scalars = (1, 0.1, 0.9, 0.99, 1e-8, 0.0, False, False)
    inputs, choices = writing_inputs(device), treadle.route(half, 2)
    stacks = x.new_ones(4, 16, 8), x.new_ones(4, 8, 8)
    quantized_stacks = [treadle.quantize(each, "int4") for each in stacks]
    integers, float8 = (treadle.quantize(x.new_ones(4, 8), name) for name in ("int8", "fp8"))
    with Recorder() as recorder:
        writing_forms(*inputs)
        for name, entry in DIFFERENTIABLE.items():
            function = getattr(treadle, name)
            if entry.inputs and "out" in inspect.signature(function).parameters:
                tensors = [torch.randn(s, device=device) for s in entry.inputs((2, 8))]
                function(*tensors, out=x.clone(), **entry.options)
        treadle.linear(x, x.new_ones(4, 8), out=half)
        treadle.linear(x, integers, out=half)
        treadle.experts(x, *choices, *stacks, out=x.clone())
        treadle.experts(x, *choices, *quantized_stacks, out=x.clone())
        rows, gates = x.view(1, 2, 2, 4), half[None, :, :2]
        treadle.gated_delta_rule(rows, rows, rows, gates, gates, out=rows.clone())
        treadle.causal_conv1d(x[None], x.T, out=x[None].clone())
        integers.dequantize()
        treadle.linear_fp8(*treadle.rms_norm_fp8(x, None), float8, out_dtype=x.dtype)
        torch.ops.treadle.multi_tensor_adam_out(
            *([x.abs()] for _ in range(4)), [], [x.new_zeros(())], *[None] * 3, *adam_scalars
        )
    assert {op.name() for op, _ in recorder.calls} == {
        f"treadle::{name}" for name in torch.ops.treadle if name.endswith("_out")
    }
    for op, arguments in recorder.calls:
        # opcheck takes an input that is also an output for an undeclared write.
        apart = tree_map_only(torch.Tensor, torch.clone, arguments)
        if "fp8" in op.name():  # Its other checks need arithmetic on float8, which torch lacks.
            torch.library.opcheck(op, apart, test_utils="test_faketensor")
        else:
            torch.library.opcheck(op, apart)


def test_the_policy_reaches_a_compiled_backward(device):
    inputs = CASES["swiglu"].inputs(device, requires_grad=True)
    function = compiled(lambda x, gate: treadle.swiglu(x, gate))
    function(*inputs).sum().backward()
    with treadle.policy(per_op="swiglu_backward=vendor:intel"):
        result = function(*inputs)
    with pytest.raises(treadle.UnsupportedError, match="swiglu_backward"):
        result.sum().backward()


def test_export():
    module = treadle.nn.RMSNorm(8)
    x = torch.randn(2, 8)
    program = torch.export.export(module, (x,))
    assert "torch.ops.treadle.rms_norm" in program.graph_module.code
    assert torch.equal(program.module()(x + 1), module(x + 1))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace")
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace")
def test_a_jit_trace_holds_the_operator():
    traced = torch.jit.trace(lambda x: treadle.swiglu(x, x), torch.randn(4))
    x = torch.randn(4)
    assert torch.equal(traced(x), treadle.swiglu(x, x))


@pytest.mark.parametrize("imports", ["treadle, torch", "torch, treadle"])
def test_compiling_can_be_the_first_call(imports):
    output = run_python(f"""
        import {imports}
        from torch._dynamo.testing import AotEagerAndRecordGraphs

        backend = AotEagerAndRecordGraphs()
        function = lambda x: treadle.rms_norm(x, None, 0.0)
        norm = torch.compile(function, fullgraph=True, backend=backend)
        x = torch.full((2,), 2.0, requires_grad=True)
        norm(x)[0].backward()
        print(norm(x).tolist(), x.grad.tolist(), len(backend.graphs))
    """)
    assert output == "[1.0, 1.0] [0.25, -0.25] 1"


def test_tracing_does_not_copy_the_table_of_modules():
    def layer(x, table):
        heads = treadle.rms_norm(x, None, out_dtype=torch.float32)
        return treadle.apply_rotary(heads, heads, table, table)

    torch.compiler.reset()
    traced = torch._dynamo.explain(layer)(torch.ones(1, 2, 3, 8), torch.ones(1, 3, 8))
    assert traced.graph_count == 1 and traced.out_guards
    assert not [guard.name for guard in traced.out_guards if "modules" in guard.name]
