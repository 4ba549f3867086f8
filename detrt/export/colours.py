"""How a frame's colours become a network's input. No PyTorch here."""

from dataclasses import dataclass, replace

import numpy as np

from detrt.core.errors import DetrtError
from detrt.core.options import show

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


def imagenet_colours(channels: int) -> "Colours":
    """For one channel, the averages of ImageNet's three."""
    return Colours((0.449,), (0.226,)) if channels == 1 else Colours(IMAGENET_MEAN, IMAGENET_STD)


def _per_channel(values: tuple[float, ...], channels: int, name: str) -> tuple[float, ...]:
    if len(values) == channels:
        return values
    if len(set(values)) > 1:
        raise DetrtError(f"The {name} is {show(values)}, but the model takes {channels} channel(s). Give one number.")
    return values[:1] * channels


@dataclass(frozen=True)
class Colours:
    """The network gets (pixel - mean) / std, of pixels from 0 to 1. Both have a number for each of its channels."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool = False  # whether its first channel is blue

    @property
    def is_grey(self) -> bool:
        return len(self.mean) == 1

    def for_channels(self, channels: int) -> "Colours":
        """With a number for each of so many channels. One number serves them all."""
        mean = _per_channel(self.mean, channels, "mean")
        std = _per_channel(self.std, channels, "standard deviation")
        return replace(self, mean=mean, std=std)

    def after_loader(self, normalise: str, pixel_range: int, channel_order: str = "rgb") -> "Colours":
        """This normalisation and what a data loader did before it, as one step."""
        mean, std = np.array(self.mean), np.array(self.std)
        if normalise == "none":
            mean, std = np.zeros_like(mean), np.ones_like(std)
        elif normalise == "twice":
            first = replace(imagenet_colours(len(mean)), bgr=self.bgr).in_rgb_order()
            mean = first.mean + mean * first.std
            std = std * first.std
        return Colours(
            mean=tuple((mean / pixel_range).tolist()),
            std=tuple((std / pixel_range).tolist()),
            bgr=self.bgr != (channel_order == "bgr"),
        )

    def in_rgb_order(self) -> "Colours":
        """The same normalisation, for the network with its first and last input channels swapped if it took BGR."""
        return replace(self, mean=self.mean[::-1], std=self.std[::-1], bgr=False) if self.bgr else self

    @property
    def pixel_range(self) -> int:
        """255 if these numbers make sense only for pixels from 0 to 255, and otherwise 1."""
        return 255 if max(self.mean) > 2 or min(self.std) > 10 else 1
