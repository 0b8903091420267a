"""Recognises a scanned UNet in whatever precision it is served, which its digest cannot."""

from typing import Any

import torch

from sentinel_core.encoding import sha256

_VALUES_PER_TENSOR = 1024


@torch.inference_mode()
def unet_fingerprint(pipe: Any) -> str:
    """Of the weights' signs: rounding keeps them all, and training flips some.

    It is no commitment. It only picks the provider's own record of a trigger.
    """
    unet = getattr(pipe, "unet", None)
    weights = () if unet is None else unet.parameters()
    signs = [each.flatten()[:_VALUES_PER_TENSOR].signbit().cpu() for each in weights]
    return sha256(b"".join(each.numpy().tobytes() for each in signs))
