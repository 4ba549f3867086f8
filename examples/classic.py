"""Two single-level Faster R-CNNs, built from torchvision's parts. Train one, then:

detrt export examples/classic.py:vgg16 --weights trained.pth -o vgg16.onnx
"""

import torchvision
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import MultiScaleRoIAlign

from detrt import RoIMaxPool

CLASSES = 21  # PASCAL VOC's twenty, and the background
RATIOS = ((0.5, 1.0, 2.0),)


def vgg16(pooler: MultiScaleRoIAlign | None = None) -> FasterRCNN:
    """The backbone and anchors of Ren et al., 2015: VGG16 without its last pooling, so of stride 16."""
    backbone = torchvision.models.vgg.make_layers(torchvision.models.vgg.cfgs["D"])[:-1]
    backbone.out_channels = 512
    anchors = AnchorGenerator(((128, 256, 512),), RATIOS)
    pooler = pooler or MultiScaleRoIAlign(["0"], output_size=7, sampling_ratio=2)
    return FasterRCNN(backbone, CLASSES, rpn_anchor_generator=anchors, box_roi_pool=pooler)


def vgg16_max_pooling() -> FasterRCNN:
    """The same with the paper's RoI pooling, which needs detrt's plugins on TensorRT."""
    return vgg16(RoIMaxPool(output_size=7, stride=16))


def mobilenet_v2() -> FasterRCNN:
    """Stride 32, with small anchors for small frames."""
    backbone = torchvision.models.mobilenet_v2().features
    backbone.out_channels = 1280
    anchors = AnchorGenerator(((16, 32, 64),), RATIOS)
    pooler = MultiScaleRoIAlign(["0"], output_size=7, sampling_ratio=2)
    return FasterRCNN(backbone, CLASSES, min_size=256, max_size=448, rpn_anchor_generator=anchors, box_roi_pool=pooler)
