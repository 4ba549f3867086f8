"""How a frame's colours become a network's input. No PyTorch here."""

from dataclasses import dataclass, replace

import numpy as np

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class Colours:
    """The network gets (pixel - mean) / std, of pixels from 0 to 1. Both are in the order of its channels."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool = False  # whether its first channel is blue

    def after_loader(self, normalise: str, pixel_range: int, channel_order: str) -> "Colours":
        """This normalisation and what a data loader did before it, as one step."""
        mean, std = np.array(self.mean), np.array(self.std)
        if normalise == "none":
            mean, std = np.zeros(3), np.ones(3)
        elif normalise == "twice":
            first = Colours(IMAGENET_MEAN, IMAGENET_STD, self.bgr).in_rgb_order()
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
