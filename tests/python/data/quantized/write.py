"""Writes the checkpoints beside this file, each by its layout's own library.

They come from gptqmodel 7.7.0, compressed-tensors 0.21.0 and, for FP8, transformers 5.27.1. Each
`products.json` holds what that library reads back: each layer's weight times cos(0), cos(1), ...
On two cores GPTQModel needs GPTQMODEL_CPU_WORKERS=2.

    python write.py [NAME ...]
"""

import json
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file

VOCAB = 32


def dense_model(dtype):
    config = transformers.LlamaConfig(
        vocab_size=VOCAB,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        attention_bias=True,
        initializer_range=0.1,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config)
    with torch.no_grad():
        for layer in layers_of(model).values():
            # These rows get the lowest and the highest zero point.
            layer.weight[1].abs_()
            layer.weight[4].abs_().neg_()
            if layer.bias is not None:
                layer.bias.normal_(std=0.1)
    return model.to(dtype)


def model_of_experts(dtype, inner=32):
    config = transformers.Qwen3MoeConfig(
        vocab_size=VOCAB,
        hidden_size=64,
        moe_intermediate_size=inner,
        num_experts=3,
        num_experts_per_tok=2,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=inner,
        initializer_range=0.1,
        pad_token_id=0,
    )
    torch.manual_seed(0)
    return transformers.Qwen3MoeForCausalLM(config).to(dtype)


def layers_of(model):
    return {name: each for name, each in model.named_modules() if name.endswith("_proj")}


def by_gptqmodel(folder, make_model=dense_model, **settings):
    import gptqmodel
    from tokenizers import Tokenizer, models

    words = Tokenizer(models.WordLevel({str(i): i for i in range(VOCAB)}, unk_token="0"))
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="0", bos_token="1", eos_token="2"
    )
    is_awq = settings.get("format") == "gemm"
    with tempfile.TemporaryDirectory() as source, tempfile.TemporaryDirectory() as saved:
        make_model(torch.float16).save_pretrained(source)
        tokenizer.save_pretrained(source)
        config = gptqmodel.QuantizeConfig(device="cpu", offload_to_disk=False, **settings)
        model = gptqmodel.GPTQModel.load(source, config, dtype=torch.float16)
        rows = torch.randint(3, VOCAB, (16, 1, 64))
        model.quantize([{"input_ids": ids, "attention_mask": ids > 0} for ids in rows])
        model.save(saved)
        backend = gptqmodel.BACKEND.AWQ_TORCH if is_awq else gptqmodel.BACKEND.GPTQ_TORCH
        model = gptqmodel.GPTQModel.load(saved, device="cpu", backend=backend, dtype=torch.float16)
        for name in ("config.json", "model.safetensors"):
            (folder / name).write_bytes(Path(saved, name).read_bytes())
    weights = {}
    for name, layer in layers_of(model.model).items():
        layer.bias = None
        weights[name] = layer(torch.eye(layer.in_features, dtype=torch.float16)).t()
    return weights


def read_by_transformers(folder, **options):
    model = transformers.LlamaForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)
    # compressed-tensors decompresses in the first forward.
    model(torch.tensor([[1]]))
    return {name: layer.weight for name, layer in layers_of(model).items()}


def by_compressed_tensors(folder):
    """Each layer has another scheme."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.utils import calculate_qparams

    def scheme(target, activations=None, **weights):
        return {"targets": [target], "weights": weights, "input_activations": activations}

    per_token = {"strategy": "token", "dynamic": True}
    in_fp8 = {"type": "float", "strategy": "tensor"}
    schemes = [
        scheme("Linear", num_bits=4, group_size=32),
        scheme("re:.*k_proj", num_bits=4, group_size=32, symmetric=False),
        scheme("re:.*v_proj", num_bits=8, group_size=32, symmetric=False),
        scheme("re:.*o_proj", per_token, strategy="channel"),
        scheme("re:.*gate_proj", in_fp8, **in_fp8),
        scheme("re:.*up_proj", in_fp8 | per_token, type="float", strategy="channel"),
        scheme(
            "model.layers.0.mlp.down_proj",
            in_fp8 | per_token,
            type="float",
            strategy="block",
            block_structure=[32, 64],
        ),
    ]
    groups = {f"group_{index}": each for index, each in enumerate(schemes)}
    model = dense_model(torch.float16)
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for layer in layers_of(model).values():
        shape = layer.weight_scale.shape
        down, across = shape if len(shape) == 2 else (1, 1)
        cells = layer.weight.data.view(down, -1, across, layer.in_features // across)
        low, high = cells.amin((1, 3)).view(shape), cells.amax((1, 3)).view(shape)
        scale, zero_point = calculate_qparams(low, high, layer.quantization_scheme.weights)
        layer.weight_scale.data.copy_(scale)
        layer.weight_zero_point.data.copy_(zero_point)
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(0.01)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    (folder / "generation_config.json").unlink()
    return read_by_transformers(folder)


def by_transformers(folder):
    from transformers.integrations.finegrained_fp8 import Fp8Quantize
    from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

    model = dense_model(torch.bfloat16)
    config = transformers.FineGrainedFP8Config(weight_block_size=(32, 32))
    # Its quantiser runs whole only on a GPU.
    quantize, state = Fp8Quantize(FineGrainedFP8HfQuantizer(config)), model.state_dict()
    for name, layer in layers_of(model).items():
        state |= quantize.convert({f"{name}.weight": [layer.weight.data]}, model=model)
    model.config.quantization_config, model.config.dtype = config, model.dtype
    model.config.save_pretrained(folder)
    save_file(state, folder / "model.safetensors", {"format": "pt"})
    dense = transformers.FineGrainedFP8Config(dequantize=True)
    return read_by_transformers(folder, quantization_config=dense)


WRITERS = {
    "gptq": partial(by_gptqmodel, group_size=32, sym=False, desc_act=True, format="gptq"),
    "gptq_v2": partial(
        by_gptqmodel,
        group_size=32,
        format="gptq_v2",
        act_group_aware=False,
        dynamic={"+:.*up_proj": {"bits": 8, "group_size": -1}, "-:.*k_proj": {}},
    ),
    "awq": partial(by_gptqmodel, group_size=32, sym=False, quant_method="awq", format="gemm"),
    "compressed-tensors": by_compressed_tensors,
    "fp8": by_transformers,
    "experts-gptq": partial(by_gptqmodel, make_model=model_of_experts, group_size=32, sym=False),
    "experts-awq": partial(
        by_gptqmodel,
        make_model=partial(model_of_experts, inner=64),  # Its search needs 64 outputs.
        group_size=32,
        sym=False,
        quant_method="awq",
        format="gemm",
    ),
}

if __name__ == "__main__":
    for layout in sys.argv[1:] or WRITERS:
        folder = Path(__file__).parent / layout
        folder.mkdir(exist_ok=True)
        products = {}
        for name, weight in WRITERS[layout](folder).items():
            product = weight.double() @ torch.arange(weight.shape[1]).double().cos()
            products[name] = [round(each, 5) for each in product.tolist()]
        (folder / "products.json").write_text(json.dumps(products) + "\n")
