"""Networks that take one channel. They are given a frame's luma, through the weights of their first convolution."""

import torch
from torch import Tensor, nn

from detrt.export.live import evaluating, for_model

_LUMA = (0.299, 0.587, 0.114)  # of red, green and blue: ITU-R BT.601, as in OpenCV, Pillow and torchvision
_PROBE_SIDE = 128


def luma_of(rgb: Tensor) -> Tensor:
    """[..., 3, H, W] to [..., 1, H, W]."""
    return (rgb * rgb.new_tensor(_LUMA).view(3, 1, 1)).sum(-3, keepdim=True)


class LumaConv2d(nn.Conv2d):
    """A convolution of one channel that takes RGB, and convolves its luma.

    It keeps, trains and saves weights for one channel. Exported, it is an ordinary convolution of three.
    """

    luma: Tensor

    def forward(self, rgb: Tensor) -> Tensor:
        return self._conv_forward(rgb, self.weight * self.luma, self.bias)


def give_luma(convolution: nn.Conv2d) -> None:
    """Makes it a `LumaConv2d`, in place."""
    convolution.__class__ = LumaConv2d
    convolution.register_buffer("luma", convolution.weight.new_tensor(_LUMA).view(1, 3, 1, 1), persistent=False)


def takes_luma(network: nn.Module) -> bool:
    return any(isinstance(layer, LumaConv2d) for layer in network.modules())


def grey_stem(network: nn.Module) -> nn.Conv2d | None:
    """The first convolution of a network that takes one channel. One that makes RGB grey by itself has none."""
    narrow = [layer for layer in network.modules() if isinstance(layer, nn.Conv2d) and layer.in_channels == 1]
    if not narrow:
        return None
    try:
        with evaluating(network):
            network(for_model(torch.zeros(1, 3, _PROBE_SIDE, _PROBE_SIDE), network))
    except RuntimeError:
        return narrow[0]
    return None
