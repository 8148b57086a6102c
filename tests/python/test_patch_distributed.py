"""Two gloo processes train a patched model as one process trains the stock one."""

import peft
import pytest
import torch
import transformers
from every_model import build as build_named
from fp8_checks import allow_fp8
from gloo_ranks import WORLD_SIZE, check_on_each_rank
from tiny_models import (
    LAYERS,
    assert_near,
    counted_calls,
    fuse_at_any_size,
    make_ids,
    make_model,
    row_of,
)
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor

import treadle
import treadle.optim


def train(model, adamw, batches):
    """Returns the whole of the trained weights."""
    # With the default eps, Adam's first steps would keep only the gradients' signs.
    optimizer = adamw(model.parameters(), 1e-2, eps=1e-2)
    for ids in batches:
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    whole = [
        each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters()
    ]
    return torch.nn.utils.parameters_to_vector(whole).detach()


def shard(model, mesh, *more):
    for module in (*more, *model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def check_lora(mesh, batches, own_batches):
    def build():
        config = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
        return peft.inject_adapter_in_model(config, make_model(tie_word_embeddings=False))

    start = torch.nn.utils.parameters_to_vector(build().parameters()).detach()
    expected = train(build(), torch.optim.AdamW, batches) - start
    for wrap in (torch.nn.parallel.DistributedDataParallel, lambda model: shard(model, mesh)):
        with counted_calls() as counts:
            trained = train(wrap(treadle.patch(build())), treadle.optim.AdamW, own_batches)
        assert_near(trained - start, expected, 1e-4)
        assert counts["gated_linear"] == len(batches) * LAYERS


def check_fp8(mesh, batches):
    """Both ranks get the same batches, since other tokens would share other scales."""

    def build():
        return treadle.patch(make_model(tie_word_embeddings=False), fp8=True)

    start = torch.nn.utils.parameters_to_vector(build().parameters()).detach()
    expected = train(build(), treadle.optim.AdamW, batches[:1]) - start
    for wrap in (torch.nn.parallel.DistributedDataParallel, lambda model: shard(model, mesh)):
        with counted_calls() as counts:
            model = wrap(build())
            trained = train(model, treadle.optim.AdamW, batches[:1])
        assert_near(trained - start, expected)
        assert counts["linear_fp8"] == 12 * LAYERS
        # In each layer eight of weights and one of attention's result, whose heads are narrow.
        # FSDP2 hooks the last layer's result, so its gradient is cast too.
        assert counts["cast_fp8_tiles"] == 9 * LAYERS + isinstance(model, FSDPModule)
    model = treadle.patch(shard(make_model(tie_word_embeddings=False), mesh), fp8=True)
    assert_near(train(model, treadle.optim.AdamW, batches[:1]) - start, expected)


def check_family(family, operator, per_step, mesh, batches, own_batches):
    def build():
        return build_named(f"{family}ForCausalLM")

    start = torch.nn.utils.parameters_to_vector(build().parameters()).detach()
    expected = train(build(), torch.optim.AdamW, batches) - start
    with counted_calls() as counts:
        trained = train(shard(treadle.patch(build()), mesh), treadle.optim.AdamW, own_batches)
    assert_near(trained - start, expected, 1e-4)
    assert counts[operator] == len(batches) * per_step


def load_in_parallel(folder, **options):
    config = transformers.distributed.DistributedConfig(tp_size=WORLD_SIZE, **options)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, distributed_config=config)


def check_parallel_experts(folder, ids, **options):
    """Each rank holds half of their weights. transformers has bound their stock forward by then."""
    stock, model = (load_in_parallel(folder, **options).train() for _ in range(2))
    with counted_calls() as counts:
        losses = [each(ids, labels=ids).loss for each in (treadle.patch(model), stock)]
        sum(losses).backward()
        # Without gradients, transformers may send the tokens in another way.
        with torch.no_grad():
            assert_near(model(ids).logits, stock(ids).logits)
    assert counts["experts"] == 2 * counts["experts_backward"] == 2 * len(model.model.layers)
    assert_near(*losses)
    for pair in zip(model.parameters(), stock.parameters(), strict=True):
        grads = [p.grad.to_local() if isinstance(p.grad, DTensor) else p.grad for p in pair]
        torch.testing.assert_close(*grads, rtol=1e-3, atol=1e-6)
    experts = model.model.layers[0].mlp.experts
    assert WORLD_SIZE * experts.down_proj.to_local().numel() == experts.down_proj.numel()
    row = row_of(model, type(experts).__name__)
    assert (row.operators, row.reason) == (("experts",), "")
    with counted_calls() as counts:
        assert_near(treadle.unpatch(model)(ids, labels=ids).loss, losses[1])
    assert not counts


def check_expert_parallelism(folder, ids):
    is_newer = hasattr(transformers.distributed.DistributedConfig, "ep_implementation")
    by_expert = {"ep_size": WORLD_SIZE} if is_newer else {"enable_expert_parallel": True}
    check_parallel_experts(folder / "Qwen3Moe", ids, **by_expert)
    check_parallel_experts(folder / "GptOss", ids, **by_expert)
    if is_newer:
        check_parallel_experts(folder / "GptOss", ids, **by_expert, ep_implementation="all_reduce")
    styles = {"": "moe_tp_experts", ".gate_up_proj": "packed_colwise", ".down_proj": "rowwise"}
    by_column = {f"model.layers.*.mlp.experts{name}": style for name, style in styles.items()}
    check_parallel_experts(folder / "Qwen3Moe", ids, tp_plan=by_column)
    refusal = pytest.raises(treadle.UnsupportedError, match="cannot be run in parallel")
    with treadle.quantized_checkpoints(), refusal:
        load_in_parallel(folder / "quantized", **by_expert)


def check_on_rank(rank, folder):
    mesh = init_device_mesh("cpu", (WORLD_SIZE,))

    def build():
        return make_model(tie_word_embeddings=False)

    start = torch.nn.utils.parameters_to_vector(build().parameters()).detach()
    batches = [make_ids(batch=2 * WORLD_SIZE) for _ in range(2)]
    expected = train(build(), torch.optim.AdamW, batches) - start
    own_batches = [ids.chunk(WORLD_SIZE)[rank] for ids in batches]

    def check(model, *, is_patched=True, is_loss_fused=True):
        with counted_calls() as counts:
            assert_near(train(model, treadle.optim.AdamW, own_batches) - start, expected, 1e-4)
        assert counts["qk_norm_rotary"] == len(batches) * LAYERS * is_patched
        assert counts["linear_cross_entropy"] == len(batches) * (is_patched and is_loss_fused)

    check(torch.nn.parallel.DistributedDataParallel(treadle.patch(build())))
    check(shard(treadle.patch(build()), mesh))
    check(treadle.patch(shard(build(), mesh)))

    # These gather their weights only when they are called.
    model = treadle.patch(build())
    layer = model.model.layers[0]
    parts = (model.lm_head, layer.post_attention_layernorm, layer.mlp.down_proj)
    check(shard(model, mesh, *parts), is_loss_fused=False)

    restored = treadle.unpatch(shard(treadle.patch(build()), mesh))
    assert isinstance(restored, FSDPModule)
    check(restored, is_patched=False)

    with pytest.MonkeyPatch.context() as monkeypatch:
        fuse_at_any_size(monkeypatch)
        check_lora(mesh, batches, own_batches)
    check_family("Qwen3Moe", "experts_backward", 2, mesh, batches, own_batches)
    check_family("Qwen3_5", "gated_delta_rule_backward", 1, mesh, batches, own_batches)
    check_expert_parallelism(folder, batches[0])
    with allow_fp8("cpu"):
        check_fp8(mesh, batches)


def test_ddp_and_fsdp2(tmp_path):
    for family in ("Qwen3Moe", "GptOss"):
        build_named(f"{family}ForCausalLM").save_pretrained(tmp_path / family)
    quantized = treadle.quantize(build_named("Qwen3MoeForCausalLM"), "int8")
    quantized.save_pretrained(tmp_path / "quantized")
    check_on_each_rank(check_on_rank, tmp_path)
