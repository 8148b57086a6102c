"""The routers of experts. Their logits are the stock ones, and `route` chooses from them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from treadle._ops.experts import MOST_EXPERTS
from treadle._ops.product import linear
from treadle._patch.kernels import Kernels, autocast_dtype, kernels_for
from treadle._patch.projections import takes_over
from treadle._patch.recognition import Known
from treadle._torch.plain import is_plain_tensor

_OPTIONS = ("renormalize", "groups", "top_groups", "scale")
_TENSORS = ("weight", "linear_bias", "bias")


def _chooses_alike(count: int, top_k: Any, options: dict[str, Any]) -> bool:
    """Whether `route` chooses as the stock code does, which may fail or leave its groups."""
    groups, top_groups = options.get("groups", 1), options.get("top_groups", 1)
    if not all(type(each) is int and each > 0 for each in (top_k, groups, top_groups)):
        return False
    size = count // groups
    has_groups = size > 1 and size * groups == count and top_groups <= groups
    is_number = isinstance(options.get("scale", 1), (int, float))
    return has_groups and is_number and top_k <= size * top_groups


def make_router_forward(stock: Any, known: Known) -> Callable[..., Any]:
    form, names = known.form, known.names

    def run(kernels: Kernels, module: Module, x: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        if "parametrizations" in module._modules:
            return None
        tensors = {slot: getattr(module, names[slot]) for slot in _TENSORS if slot in names}
        if not all(map(is_plain_tensor, tensors.values())):
            return None
        weight, top_k = tensors["weight"], getattr(module, names["top_k"])
        options = {slot: getattr(module, names[slot]) for slot in _OPTIONS if slot in names}
        if len(weight) > MOST_EXPERTS or not _chooses_alike(len(weight), top_k, options):
            return None
        if "width" in names:
            x = x.reshape(-1, getattr(module, names["width"]))
        if form.has_float32_logits:
            x, weight = x.float(), weight.float()
        # Under autocast the stock weights' dtype depends on the device.
        if x.dim() != 2 or x.dtype != weight.dtype or autocast_dtype(x) not in (None, x.dtype):
            return None
        is_ours = kernels.is_complete and takes_over(x)
        product: Any = linear if is_ours else torch.nn.functional.linear
        logits = product(x, weight, tensors.get("linear_bias"))
        options["renormalize"] = bool(options.get("renormalize", True))
        chosen = kernels.route(logits, top_k, score=form.score, bias=tensors.get("bias"), **options)
        if chosen is None:
            return None
        weights, ids = chosen
        return logits, weights.to(logits.dtype) if form.rounds_weights else weights, ids.long()

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        kernels = kernels_for(args[0]) if len(args) == 1 and not kwargs else None
        results = run(kernels, self, args[0]) if kernels is not None and known.holds(self) else None
        return stock.forward(self, *args, **kwargs) if results is None else results

    return forward
