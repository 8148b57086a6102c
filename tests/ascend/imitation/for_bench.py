"""What `treadle bench` needs of torch_npu.

The fused operators have the parameters and results of op-plugin's schemas, refuse what its manual
rules out, and compute in f32 with PyTorch's own operators.
"""

from types import SimpleNamespace

import torch
import torch.nn.functional as F


def _require(condition, rule):
    if not condition:
        raise RuntimeError(rule)


def _without_backward(*results):
    return tuple(each.detach() for each in results)


def npu_rms_norm(self, gamma, epsilon=1e-6):
    rstd = torch.rsqrt(self.float().square().mean(-1, keepdim=True) + epsilon)
    return (self * rstd * gamma).to(self.dtype), rstd.detach()


def npu_gemma_rms_norm(self, gamma, epsilon=1e-6):
    return _without_backward(*npu_rms_norm(self, gamma.float() + 1, epsilon))


def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    return _without_backward(*npu_rms_norm(x1 + x2, gamma, epsilon), x1 + x2)


def npu_swiglu(self, dim=-1):
    first, second = self.float().chunk(2, dim)
    return (F.silu(first) * second).to(self.dtype)


def npu_rotary_mul(self, r1, r2):
    _require(self.ndim == r1.ndim == r2.ndim in (3, 4), "the tensors have 3 or 4 axes")
    first, second = self.float().chunk(2, -1)
    return (self.float() * r1 + torch.cat((-second, first), -1) * r2).to(self.dtype)


def npu_fusion_attention(
    query, key, value, head_num, input_layout, *, atten_mask=None, scale=1.0, sparse_mode=0
):
    _require(input_layout == "BSND", "only BSND is imitated")
    _require(head_num == query.shape[2], "head_num counts the query's heads")
    key, value = (x.float().repeat_interleave(head_num // x.shape[2], 2) for x in (key, value))
    scores = torch.einsum("bsnd,btnd->bnst", query.float(), key) * scale
    if sparse_mode or atten_mask is not None:
        _require(sparse_mode == 3, "only the mask from the lower right is imitated")
        _require(atten_mask.shape == (2048, 2048), "the compressed mask is 2048 by 2048")
        queries, keys = scores.shape[2:]
        scores = scores.masked_fill(atten_mask[keys - queries : keys, :keys], -torch.inf)
    out = torch.einsum("bnst,btnd->bsnd", scores.softmax(-1), value)
    return out.to(query.dtype), None, None, None, 0, 0, 0


def add_to(torch_npu):
    vars(torch_npu).update({name: f for name, f in globals().items() if name.startswith("npu_")})
    vars(torch_npu.npu).update(
        set_device=lambda device: None,
        get_device_name=lambda device=None: "the stand-in",
        get_device_properties=lambda device=None: SimpleNamespace(L2_cache_size=1 << 10),
        synchronize=lambda device=None: torch.zeros(1, device="npu").cpu(),
    )
