"""The public `detrt.RoIMaxPool`. Pickled models name this module, so the class must stay in it."""

from torch import Tensor
from torchvision.ops import MultiScaleRoIAlign, roi_pool


class RoIMaxPool(MultiScaleRoIAlign):
    """The max pooling of Fast R-CNN (Girshick, 2015) on one feature map, as torchvision's `box_roi_pool`.

    Example:
        model = FasterRCNN(backbone, num_classes=21, box_roi_pool=detrt.RoIMaxPool(7, stride=16))
    """

    def __init__(self, output_size: int = 7, stride: int = 16) -> None:
        super().__init__(["0"], output_size, sampling_ratio=0)
        self.stride = stride

    def forward(self, features: dict[str, Tensor], boxes: list[Tensor], image_shapes: object) -> Tensor:
        return roi_pool(features["0"], boxes, self.output_size, 1 / self.stride)
