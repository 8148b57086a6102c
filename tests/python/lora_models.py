"""Gives a tiny model adapters that are not zero."""

import peft
import torch


def adapt(model, **settings):
    defaults = {
        "r": 8,
        "lora_alpha": 12,
        "target_modules": "all-linear",
        "init_lora_weights": False,
    }
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig("CAUSAL_LM", **defaults | settings))


def first_layer(model):
    return model.base_model.model.model.layers[0]
