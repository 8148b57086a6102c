"""Adam and AdamW, which update any number of tensors in a few launches."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from treadle._torch.plain import FLOAT_DTYPES, PLAIN_TYPES
from treadle._torch.writers import writers

__all__ = ["Adam", "AdamW"]

# Of the stored state. It stands in each parameter group, which every checkpointer keeps.
_STATE_VERSION = 1
# How the state is held is the new optimiser's choice, not the checkpoint's.
_OWN_OPTIONS = ("master_weights", "state_dtype")

_ADAM = writers["multi_tensor_adam"]


def _check_group(owner: str, group: dict[str, Any]) -> None:
    for name in ("lr", "eps", "weight_decay"):
        value = group[name]
        if isinstance(value, Tensor):
            if value.numel() != 1:
                raise ValueError(f"{owner}: {name} has {value.numel()} elements; expected one")
        elif not value >= 0:
            raise ValueError(f"{owner}: {name} is {value}; expected 0 or more")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"{owner}: betas is {group['betas']}; expected two values in [0, 1)")
    if group["state_dtype"] not in (None, *FLOAT_DTYPES):
        raise TypeError(
            f"{owner}: state_dtype is {group['state_dtype']}; "
            "expected torch.float32, torch.float16, torch.bfloat16 or None"
        )
    for name in ("amsgrad", "maximize"):
        if group.get(name):
            raise ValueError(f"{owner}: {name} is set, which this optimiser does not implement")
    if group["state_version"] > _STATE_VERSION:
        raise ValueError(
            f"{owner}: the state has version {group['state_version']}; "
            f"this release reads up to {_STATE_VERSION}"
        )


def _refuse_capture(param: Tensor) -> None:
    if (
        param.is_cuda
        and not torch.compiler.is_compiling()
        and torch.cuda.is_current_stream_capturing()
    ):
        raise RuntimeError(
            "each replay would reset the optimiser's state; take one step before capturing a graph"
        )


def _shard(tensor: Any) -> Any:
    """The part of a DTensor that is on this process."""
    return getattr(tensor, "_local_tensor", tensor)


def _scalar_on(device: torch.device, tensor: Tensor | None) -> Tensor | None:
    if tensor is None:
        return None
    if hasattr(tensor, "full_tensor"):
        tensor = tensor.full_tensor()
    # A copy to the host has to be complete before the kernel reads it.
    return tensor.to(device, torch.float32, non_blocking=device.type != "cpu")


def _loaded(
    param: Tensor, saved: dict[str, Any], state_dtype: torch.dtype | None
) -> dict[str, Any]:
    state = dict(saved)
    state["step"] = torch.as_tensor(saved["step"]).to(param.device, torch.float32, copy=True)
    for name in ("exp_avg", "exp_avg_sq"):
        state[name] = saved[name].to(param.device, state_dtype, copy=True)
    # torch's optimisers round a master copy when they load it, and then leave it behind.
    master = state.pop("master_param", None)
    if master is not None and master.dtype == torch.float32 and param.dtype != torch.float32:
        state["master_param"] = master.to(param.device, copy=True)
    return state


class Adam(torch.optim.Optimizer):
    """Adam, whose weight decay is added to the gradient.

    A step never waits for the device, with GradScaler neither, and can be captured in a CUDA
    graph. A checkpoint moves to and from `torch.optim.Adam`.

    Args:
        lr: A number, or a tensor of one element. On the parameters' device, a tensor is read when
            the step runs, so that a captured step follows it.
        master_weights: Updates a float32 copy of each 16-bit parameter, which becomes that copy's
            rounding.
        state_dtype: Of the two moments. By default float32, or that of a loaded checkpoint.
    """

    _decouples_weight_decay = False
    # GradScaler then sets grad_scale and found_inf, and does not read the second itself.
    _step_supports_amp_scaling = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        master_weights: bool = False,
        state_dtype: torch.dtype | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "decoupled_weight_decay": self._decouples_weight_decay,
            "master_weights": master_weights,
            "state_dtype": state_dtype,
            "state_version": _STATE_VERSION,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            _check_group(type(self).__name__, self.defaults | param_group)
        super().add_param_group(param_group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Unlike the inherited method, does not round the state to the parameters' dtype."""
        states = {}

        def take_state(_: Adam, saved: dict[str, Any]) -> dict[str, Any]:
            groups = []
            # The inherited method reports groups that do not match.
            for own, group in zip(self.param_groups, saved["param_groups"], strict=False):
                groups.append(self._loaded_group(own, group))
                for param, key in zip(own["params"], group["params"], strict=False):
                    if saved["state"].get(key):
                        states[param] = _loaded(param, saved["state"][key], own["state_dtype"])
            return {"state": {}, "param_groups": groups + saved["param_groups"][len(groups) :]}

        # As hooks, these run between the user's own.
        with (
            self.register_load_state_dict_pre_hook(take_state),
            self.register_load_state_dict_post_hook(
                lambda _: self.state.update(states), prepend=True
            ),
        ):
            super().load_state_dict(state_dict)

    def _loaded_group(self, own: dict[str, Any], saved: dict[str, Any]) -> dict[str, Any]:
        group = self.defaults | saved | {name: own[name] for name in _OWN_OPTIONS}
        group["decoupled_weight_decay"] |= self._decouples_weight_decay
        _check_group(type(self).__name__, group)
        return group

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates every parameter that has a gradient. Returns the closure's loss, if given."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        calls = [
            self._members(group, has_masters, *map(list, zip(*rows, strict=True)))
            for group in self.param_groups
            for (_, has_masters), rows in self._gather(group).items()
        ]
        # A step is taken whole or not at all. The first call checks itself before it writes.
        for members in calls[1:]:
            _ADAM.check(*members)
        for members in calls:
            _ADAM(*members)
        return loss

    def _gather(self, group: dict[str, Any]) -> dict[tuple[int, bool], list[tuple[Any, ...]]]:
        """Each parameter's tensors, by its device and by whether it has a master copy."""
        batches: dict[tuple[int, bool], list[tuple[Any, ...]]] = {}
        states, wants_masters = self.state, group["master_weights"]
        for param in group["params"]:
            grad = param.grad
            if grad is None:
                continue
            state = states[param]
            if not state:
                _refuse_capture(param)
                state["step"] = torch.zeros((), dtype=torch.float32, device=param.device)
                for name in ("exp_avg", "exp_avg_sq"):
                    state[name] = torch.zeros_like(
                        param, dtype=group["state_dtype"] or torch.float32
                    )
            master = state.get("master_param")
            if wants_masters and master is None and param.dtype != torch.float32:
                _refuse_capture(param)
                master = state["master_param"] = param.detach().float()
            row = (grad, param, state["exp_avg"], state["exp_avg_sq"], master, state["step"])
            if type(param) not in PLAIN_TYPES and hasattr(param, "placements"):
                if grad.placements != param.placements:
                    row = (grad.redistribute(placements=param.placements), *row[1:])
                row = tuple(map(_shard, row))
            batches.setdefault((param.get_device(), master is not None), []).append(row)
        return batches

    def _members(
        self, group: dict[str, Any], has_masters: bool, *lists: list[Tensor]
    ) -> tuple[Any, ...]:
        """The arguments of one call of multi_tensor_adam."""
        grads, params, exp_avgs, exp_avg_sqs, masters, steps = lists
        device = params[0].device
        lr, lr_tensor = group["lr"], None
        if isinstance(lr, Tensor) and (not lr.is_cpu or torch.compiler.is_compiling()):
            lr, lr_tensor = 0.0, _scalar_on(device, lr)
        return (
            grads,
            params,
            exp_avgs,
            exp_avg_sqs,
            masters if has_masters else [],
            steps,
            lr_tensor,
            _scalar_on(device, getattr(self, "grad_scale", None)),
            _scalar_on(device, getattr(self, "found_inf", None)),
            1,  # step, which steps replaces
            lr,
            *group["betas"],
            group["eps"],
            group["weight_decay"],
            not group["decoupled_weight_decay"],
            False,  # no_bias_correction
        )


class AdamW(Adam):
    """Adam whose weight decay acts on the parameter itself. See `Adam` for the arguments."""

    _decouples_weight_decay = True

    def __init__(
        self,
        params: Iterable[Any],
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        master_weights: bool = False,
        state_dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(
            params,
            lr,
            betas,
            eps,
            weight_decay,
            master_weights=master_weights,
            state_dtype=state_dtype,
        )
