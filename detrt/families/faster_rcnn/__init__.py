"""torchvision's Faster R-CNN, and the boxes of its Mask and Keypoint R-CNN."""

from detrt.core.canvas import ResizeRule
from detrt.families.family import Family, Lazy, TorchvisionModel
from detrt.families.faster_rcnn.options import FasterRCNNOptions

LOW_RESOLUTION = "fasterrcnn_mobilenet_v3_large_320_fpn"
STANDARD_RULE = ResizeRule("torchvision")
FOREIGN = "another library's Faster R-CNN"

FAMILY = Family(
    name="faster_rcnn",
    title="Faster R-CNN",
    maker="torchvision",
    has_background=True,
    landmarks=r"(roi_heads|rpn)\.",
    relatives={
        r"proposal_generator\.": "a Detectron2 model",
        r"rpn_head\.rpn_": "an MMDetection model",
        r"roi_heads\.box\.": "a maskrcnn-benchmark model",
        r"RCNN_rpn\.|rpn_cls_score": FOREIGN,
        r"head\.classification_head\.": "RetinaNet, FCOS or SSD",
    },
    torchvision_models={
        "fasterrcnn_resnet50_fpn": TorchvisionModel("Faster R-CNN ResNet-50 FPN", STANDARD_RULE),
        "fasterrcnn_resnet50_fpn_v2": TorchvisionModel("Faster R-CNN ResNet-50 FPN v2", STANDARD_RULE),
        "fasterrcnn_mobilenet_v3_large_fpn": TorchvisionModel("Faster R-CNN MobileNetV3-Large FPN", STANDARD_RULE),
        LOW_RESOLUTION: TorchvisionModel("Faster R-CNN MobileNetV3-Large FPN", ResizeRule("torchvision", 320, 640)),
        "maskrcnn_resnet50_fpn": TorchvisionModel("Mask R-CNN ResNet-50 FPN", STANDARD_RULE),
        "maskrcnn_resnet50_fpn_v2": TorchvisionModel("Mask R-CNN ResNet-50 FPN v2", STANDARD_RULE),
        "keypointrcnn_resnet50_fpn": TorchvisionModel("Keypoint R-CNN ResNet-50 FPN", STANDARD_RULE),
    },
    options=FasterRCNNOptions,
    saved_arguments=("anchor_sizes", "aspect_ratios", "(box|rpn)_(score|nms)_thresh", "rpn_(pre|post)_nms_top_n_test"),
    levers=("candidates", "proposals", "rpn_skip"),
    loader=Lazy(f"{__name__}.loader", "FasterRCNNLoader"),
    learner=Lazy(f"{__name__}.learner", "FasterRCNNLearner"),
    views=Lazy(f"{__name__}.views", "FasterRCNNViews"),
)
