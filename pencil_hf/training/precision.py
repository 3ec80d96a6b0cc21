"""Whether bfloat16 pays. A device without instructions for it is many times slower in it than in float32."""

import torch


def has_fast_bfloat16(device: str | torch.device | None = None) -> bool:
    """Whether the device, by default the accelerator or else the CPU, has instructions for bfloat16."""
    device = torch.device(device or torch.accelerator.current_accelerator(check_available=True) or "cpu")
    if device.type != "cpu":
        return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return any(torch.cpu.get_capabilities().get(name) for name in ("avx512_bf16", "amx_bf16"))
