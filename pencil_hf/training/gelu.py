"""GPT-2 spells its GELU out in eight slow operations. In training, the same function is computed in one."""

from torch import Tensor, nn
from transformers.activations import NewGELUActivation


class TrainingGELU(NewGELUActivation):
    """In evaluation it is the stock one, bit for bit."""

    def forward(self, input: Tensor) -> Tensor:
        return nn.functional.gelu(input, approximate="tanh") if self.training else super().forward(input)


def replace_gelu(model: nn.Module, old: type, new: type) -> None:
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is old and not (
                child._forward_hooks or child._forward_pre_hooks or "forward" in vars(child)
            ):
                parent.register_module(name, new().train(child.training))
