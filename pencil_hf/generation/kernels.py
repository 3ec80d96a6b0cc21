"""Builds and calls the C kernels. They are optional: without a compiler, PyTorch's operations do the same work."""

import ctypes
import hashlib
import os
import shlex
import struct
import subprocess
import sys
import tempfile
from functools import cache, partial
from pathlib import Path

import torch
from torch.nn.functional import pad
from transformers.utils import logging

from .kernel_source import SOURCE, TILE
from .tape import run_step

logger = logging.get_logger("transformers.pencil")

# The kernel's numbers for those activations of transformers that it can apply.
ACTIVATIONS = {"gelu_new": 1, "gelu_pytorch_tanh": 1, "relu": 2}


@cache
def load_kernels(dtype: torch.dtype, head_size: int) -> ctypes.CDLL | None:
    """The library, built once a machine for this kind of head, or `None` where it cannot be."""
    if dtype not in (torch.float32, torch.bfloat16) or head_size % 16 or sys.platform != "linux":
        return None
    command = [*shlex.split(os.environ.get("CC") or "cc"), "-O2", "-march=native", "-fopenmp", "-fno-strict-aliasing"]
    command += [
        "-ffp-contract=fast",
        "-fno-math-errno",
        f"-DPACK={4 // dtype.itemsize}",
        f"-DSIZE={head_size}",
        f"-DTILE={TILE}",
    ]
    try:
        return ctypes.CDLL(str(_build(command)))
    except (OSError, subprocess.CalledProcessError) as error:
        logger.warning(f"PENCIL uses PyTorch's operations, since its faster C kernels could not be built: {error}")
        return None


def _build(command: list[str]) -> Path:
    # The predefined macros name the compiler and this processor's instructions, so machines may share the folder.
    macros = subprocess.run([*command, "-dM", "-E", "-xc", "-"], input=b"", capture_output=True, check=True).stdout
    folder = Path(torch.hub.get_dir()) / "pencil_kernels"
    library = folder / f"{hashlib.sha256(SOURCE.encode() + macros).hexdigest()[:32]}.so"
    if not library.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            built = Path(scratch) / library.name
            arguments = [*command, "-shared", "-fPIC", "-o", str(built), "-xc", "-"]
            subprocess.run(arguments, input=SOURCE.encode(), capture_output=True, check=True)
            built.replace(library)
    return library


class PackedLinear:
    """`x @ weight.T + bias`, then one of `ACTIVATIONS` if asked, on a copy of `weight` in the kernel's layout."""

    def __init__(
        self, kernels: ctypes.CDLL, weight: torch.Tensor, bias: torch.Tensor | None, activation: str | None
    ) -> None:
        self.kernel, self.activation = kernels.linear, ACTIVATIONS[activation] if activation else 0
        self.outputs, self.inputs = weight.shape
        missing, pack = -self.outputs % TILE, 4 // weight.dtype.itemsize
        whole_tiles = pad(weight, (0, 0, 0, missing)) if missing else weight
        self.tiles = whole_tiles.reshape(-1, TILE, self.inputs // pack, pack).transpose(1, 2).contiguous()
        self.bias = pad((weight.new_zeros(self.outputs) if bias is None else bias).float(), (0, missing))

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        x = _checked(x, self.tiles.dtype, self.inputs)
        out = x.new_empty(*x.shape[:-1], self.outputs)
        call = struct.pack(
            "9q",
            *(out.data_ptr(), x.data_ptr(), self.tiles.data_ptr(), self.bias.data_ptr()),
            *(x.numel() // self.inputs, self.inputs, self.outputs, self.activation, torch.get_num_threads()),
        )
        run_step(partial(self.kernel, call), x, out)
        return out


class KernelLayerNorm:
    """Stands in for an `nn.LayerNorm` that `suits` it."""

    @staticmethod
    def suits(norm: torch.nn.LayerNorm) -> bool:
        return norm.bias is not None and norm.bias.ndim == 1 and len(norm.bias) % 16 == 0

    def __init__(self, kernels: ctypes.CDLL, norm: torch.nn.LayerNorm) -> None:
        self.kernel, self.epsilon = kernels.layer_norm, norm.eps
        self.weight, self.bias = norm.weight.contiguous(), norm.bias.contiguous()

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        width = len(self.weight)
        x = _checked(x, self.weight.dtype, width)
        out = x.new_empty(x.shape)
        addresses = [each.data_ptr() for each in (out, x, self.weight, self.bias)]
        run_step(partial(self.kernel, struct.pack("6qd", *addresses, x.numel() // width, width, self.epsilon)), x, out)
        return out


def _checked(x: torch.Tensor, dtype: torch.dtype, width: int) -> torch.Tensor:
    """`x` as a kernel, which reads raw memory, may be given it."""
    if x.dtype != dtype or x.shape[-1] != width:
        raise ValueError(f"A layer of {width} {dtype} inputs got {x.shape[-1]} of {x.dtype}.")
    return x.contiguous()
