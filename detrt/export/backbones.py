"""Backbones, rebuilt from the shapes of their tensors."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torchvision.models.resnet import BasicBlock, Bottleneck, ResNet
from torchvision.ops import FrozenBatchNorm2d

from detrt.core.errors import DetrtError
from detrt.export.checkpoints import count_of, shape_of


def resnet_like(state: Mapping[str, Tensor], prefix: str, source: str, dilation: bool = False) -> tuple[ResNet, str]:
    """An unloaded ResNet of any depth, or ResNeXt, that fits the tensors at `prefix`; and its name."""
    depths = [count_of(state, f"{prefix}.layer{stage}") for stage in (1, 2, 3, 4)]
    width, per_group = shape_of(state, f"{prefix}.layer1.0.conv2.weight", source)[:2]
    has_bottlenecks = any(name.startswith(f"{prefix}.layer1.0.conv3.") for name in state)
    if not has_bottlenecks:
        if dilation:
            raise DetrtError(f"{source} has a ResNet of basic blocks, which detrt cannot dilate.")
        return ResNet(BasicBlock, depths), f"ResNet-{2 * sum(depths) + 2}"
    groups = width // per_group
    net = ResNet(
        Bottleneck, depths, groups=groups, width_per_group=per_group, replace_stride_with_dilation=[0, 0, dilation]
    )
    return net, f"{'ResNeXt' if groups > 1 else 'ResNet'}-{3 * sum(depths) + 2}"


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d | FrozenBatchNorm2d)]


def set_epsilon(model: nn.Module, eps: float) -> None:
    for layer in batch_norms(model):
        layer.eps = max(eps, 1e-30)  # BatchNorm2d refuses the 0 of torchvision's first COCO weights


@torch.no_grad()
def swap_red_and_blue(model: nn.Module) -> None:
    """Makes a network that took BGR take RGB, through the weights of its first convolution."""
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and layer.weight.shape[1] == 3:
            layer.weight.copy_(layer.weight.flip(1))
            return
