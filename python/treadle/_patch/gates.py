"""Gates by element, which under `batch_invariant` have the same bits anywhere in a tensor.

On the CPU, PyTorch's `sigmoid` and `softplus` have vector code and scalar code, which round
differently. A tensor's layout chooses between them. Its `exp` and `log1p` have only the first.
"""

import torch
from torch import Tensor

from treadle import _policy

# Beyond these, exp would overflow in the gradient of a sigmoid, and softplus is its argument.
_LEAST_LOGIT, _LINEAR_FROM = -80.0, 20.0


def _needs_exp(x: Tensor) -> bool:
    return x.is_cpu and _policy.is_batch_invariant()


def sigmoid(x: Tensor) -> Tensor:
    if not _needs_exp(x):
        return x.sigmoid()
    return (1 + x.float().clamp(min=_LEAST_LOGIT).neg().exp()).reciprocal().to(x.dtype)


def softplus(x: Tensor) -> Tensor:
    if not _needs_exp(x):
        return torch.nn.functional.softplus(x)
    return torch.where(x > _LINEAR_FROM, x, x.clamp(max=_LINEAR_FROM).exp().log1p())
