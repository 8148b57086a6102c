"""The forward of a trunk: the module that makes the masks and runs the decoder layers.

The stock forward runs, with our functions in place of those of transformers that make causal
masks. Ours describe a mask where our attention will read it, and call the stock ones otherwise.
"""

from __future__ import annotations

import ast
import inspect
import threading
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from treadle._patch.aliases import can_alias, with_aliases
from treadle._patch.documents import DOCUMENTS
from treadle._patch.fingerprint import UnreadableError, tree_of
from treadle._patch.masks import CausalMask
from treadle._patch.recognition import is_transformers_code
from treadle._patch.trunk_call import ATTENTIONS, TrunkCall

_FULL, _SLIDING = "create_causal_mask", "create_sliding_window_causal_mask"
FOR_GENERATE = "create_masks_for_generate"
_IS_SLIDING = {"full_attention": False, "sliding_attention": True}
_DESCRIBED_ARGUMENTS = frozenset(
    {"config", "inputs_embeds", "attention_mask", "position_ids", "cache", "past_key_values"}
)
# `generate` passes these for the models that have a function of their own.
_UNREAD_ARGUMENTS = ("token_type_ids", "mm_token_type_ids", "is_first_iteration")
_COUNTING_CALLS = frozenset({"arange", "unsqueeze", "view", "expand", "get_seq_length"})


def mask_makers_called_by(function: Any) -> tuple[str, ...]:
    return tuple(
        name
        for name in (_FULL, _SLIDING, FOR_GENERATE)
        if can_alias(function, name) and is_transformers_code(function.__globals__[name])
    )


def _counts_positions(function: Any) -> bool:
    """Whether the forward, given no `position_ids`, numbers each row's tokens one by one."""
    try:
        tree = tree_of(function)
    except UnreadableError:
        return False
    calls = {
        getattr(node.func, "attr", "")
        for statement in ast.walk(tree)
        if isinstance(statement, ast.Assign) and "position_ids" in ast.unparse(statement.targets[0])
        for node in ast.walk(statement.value)
        if isinstance(node, ast.Call)
    }
    return "arange" in calls and calls <= _COUNTING_CALLS


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call: TrunkCall | None = None


_thread = _Thread()


def _can_describe(arguments: dict[str, Any]) -> bool:
    """False if the arguments add to the mask, or another library has replaced its builder."""
    from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS, eager_mask, sdpa_mask

    for name, value in arguments.items():
        if value is not None and name not in _DESCRIBED_ARGUMENTS:
            return False
    builders = ALL_MASK_ATTENTION_FUNCTIONS
    return builders["sdpa"] is sdpa_mask and builders["eager"] is eager_mask


def _describe_by_layer_type(call: TrunkCall, arguments: dict[str, Any]) -> Any:
    config = arguments["config"].get_text_config()
    masks = {}
    for kind in getattr(config, "layer_types", None) or ():
        if kind not in _IS_SLIDING:
            return NotImplemented
        if kind not in masks:
            masks[kind] = call.describe(_IS_SLIDING[kind], {**arguments, "config": config})
            if masks[kind] is NotImplemented:
                return NotImplemented
    return masks or NotImplemented


def _make_mask_maker(namespace: dict[str, Any], name: str) -> Callable[..., Any]:
    original = namespace[name]

    def make_mask(*args: Any, **kwargs: Any) -> Any:
        call, stock = _thread.call, namespace[name]
        if call is not None and not args:
            call.find_documents(kwargs)
        if call is None or stock is not original or args or not _can_describe(kwargs):
            return stock(*args, **_with_dense_mask(kwargs))
        if name == FOR_GENERATE:
            mask = _describe_by_layer_type(call, kwargs)
        else:
            mask = call.describe(name == _SLIDING, kwargs)
        return stock(**_with_dense_mask(kwargs)) if mask is NotImplemented else mask

    return make_mask


def _with_dense_mask(kwargs: dict[str, Any]) -> dict[str, Any]:
    mask = kwargs.get("attention_mask")
    return {**kwargs, "attention_mask": mask.dense()} if type(mask) is CausalMask else kwargs


def masks_for_generate(head: Module, **kwargs: Any) -> Any:
    """With a static cache, `generate` asks the head for the masks before each forward."""
    from transformers.generation.utils import create_masks_for_generate as stock

    if kwargs["inputs_embeds"].shape[1] == 1 or not is_transformers_code(stock):
        return stock(**kwargs)
    trunks = [each for each in head.children() if each.__dict__.get(ATTENTIONS)]
    arguments = {name: each for name, each in kwargs.items() if name not in _UNREAD_ARGUMENTS}
    if len(trunks) != 1 or "forward" in vars(trunks[0]) or not _can_describe(arguments):
        return stock(**kwargs)
    call, config = TrunkCall(trunks[0], {}, None, counts_positions=False), kwargs["config"]
    if hasattr(config.get_text_config(), "layer_types"):
        masks = _describe_by_layer_type(call, arguments)
    elif config.get_text_config() is config and not getattr(config, "attention_chunk_size", None):
        masks = call.describe(getattr(config, "sliding_window", None) is not None, arguments)
    else:
        masks = NotImplemented
    return stock(**kwargs) if masks is NotImplemented else masks


def make_trunk_forward(stock: Any, makers: tuple[str, ...]) -> Callable[..., Any]:
    original, function = stock.forward, inspect.unwrap(stock.forward)
    ours = {name: _make_mask_maker(function.__globals__, name) for name in makers}
    copy, counts_positions = with_aliases(original, ours), _counts_positions(function)
    names = list(inspect.signature(function).parameters)[1:]
    place = names.index("position_ids") if "position_ids" in names else len(names)
    # Some take this by name, and so perhaps by position.
    most_args = names.index("output_attentions") if "output_attentions" in names else len(names)

    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        if (
            stock.forward is not original
            or not self.__dict__.get(ATTENTIONS)
            or len(args) > most_args
        ):
            return stock.forward(self, *args, **_with_dense_mask(kwargs))
        positions = args[place] if place < len(args) else kwargs.get("position_ids")
        outer = _thread.call
        _thread.call = call = TrunkCall(self, kwargs, positions, counts_positions)
        if call.documents is not None:
            kwargs[DOCUMENTS] = call.documents
        try:
            return copy(self, *args, **kwargs)
        finally:
            _thread.call = outer

    return forward
