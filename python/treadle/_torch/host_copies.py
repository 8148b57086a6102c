"""An NPU plans attention from lengths on the host, which some callers have only on the device."""

from torch import Tensor


def host_copies(**lengths: Tensor | None) -> dict[str, Tensor]:
    """The argument `host_NAME` for each of these that is on an NPU. It waits for the device."""
    return {
        f"host_{name}": tensor.cpu()
        for name, tensor in lengths.items()
        if tensor is not None and tensor.device.type == "npu"
    }
