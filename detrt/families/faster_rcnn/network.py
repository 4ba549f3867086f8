"""torchvision's Faster R-CNN with fixed shapes. Every setting is read from the live model."""

import copy

import torch
from torch import Tensor, nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.faster_rcnn import TwoMLPHead
from torchvision.models.detection.image_list import ImageList

from detrt.core.canvas import Size
from detrt.core.errors import DetrtError
from detrt.core.operators import MASKED, MAX_TOP_K, BatchedNMS
from detrt.export.layers import Normalize, corners_of, take_rows, xyxy_to_cxcywh
from detrt.export.ops import Operators, Outputs
from detrt.families.faster_rcnn.pooling import pooled_levels, read_pooler

MIN_DETECTION_SIDE = 1e-2  # torchvision's constant


class BoxDecoder(nn.Module):
    """Applies deltas [B, G, N, 4] to cxcywh boxes (Ren et al., 2015, eq. 2), and clips to the frame."""

    def __init__(self, coder: object, min_side: float) -> None:
        super().__init__()
        settings = vars(coder)
        self.register_buffer("weights", torch.tensor(settings["weights"], dtype=torch.float32))
        self.max_log_growth = settings["bbox_xform_clip"]
        self.min_side = min_side

    def forward(self, deltas: Tensor, origin: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
        """Returns xyxy boxes, and which of them are large enough to keep."""
        shift, log_growth = (deltas / self.weights).split(2, -1)
        centre, sides = origin.split(2, -1)
        centre = shift * sides + centre
        half = 0.5 * log_growth.clamp(max=self.max_log_growth).exp() * sides
        boxes = torch.cat([centre - half, centre + half], -1).relu().minimum(corners_of(size)[:, None])
        low, high = boxes.split(2, -1)
        return boxes, (high - low).amin(-1) >= self.min_side


class Proposals(nn.Module):
    """The region proposal network, from feature maps to a fixed number of boxes and their count."""

    def __init__(self, rpn: nn.Module, anchors: list[Tensor], ops: Operators) -> None:
        super().__init__()
        self.head = rpn.head
        self.ops = ops
        self.decode = BoxDecoder(rpn.box_coder, rpn.min_size)
        self.register_buffer("anchors", xyxy_to_cxcywh(torch.cat(anchors)))
        self.per_level = min(rpn.pre_nms_top_n(), max(map(len, anchors)))
        # Objectness is ranked as a logit, which does not saturate into ties as its sigmoid does.
        floor = torch.tensor(float(rpn.score_thresh)).logit().clamp(MASKED, -MASKED).item()
        kept = min(rpn.post_nms_top_n(), self.per_level * len(anchors))
        self.nms = BatchedNMS(float(rpn.nms_thresh), floor, kept)

    def forward(self, features: list[Tensor], size: Tensor) -> tuple[Tensor, Tensor]:
        batch = len(size)
        first = 0  # the index of a level's first anchor
        levels = []
        for logits, deltas in zip(*self.head(features), strict=True):
            logits = logits.permute(0, 2, 3, 1).reshape(batch, -1).float()  # [B, anchors]
            deltas = deltas.permute(0, 2, 3, 1).reshape(batch, -1, 4).float()
            total = logits.shape[1]
            logits, index = logits.topk(min(self.per_level, total))
            best = [logits[..., None], take_rows(deltas, index), self.anchors[first : first + total][index]]
            # A level with few anchors is filled up with rows that no filter passes.
            filler = (0, 0, 0, self.per_level - index.shape[1])
            levels.append(nn.functional.pad(torch.cat(best, 2), filler, value=MASKED))
            first += total
        logits, deltas, anchors = torch.stack(levels, 1).split([1, 4, 4], 3)  # [B, levels, N, ...]
        boxes, large = self.decode(deltas, anchors, size)
        boxes, _, _, count = self.ops.nms(self.nms, boxes, torch.where(large, logits[..., 0], MASKED))
        return boxes, count


def features_of(backbone: nn.Module, pixels: Tensor) -> dict[str, Tensor]:
    features = backbone(pixels)
    return {"0": features} if isinstance(features, Tensor) else features


def rpn_features(features: dict[str, Tensor], levels: int) -> dict[str, Tensor]:
    """The maps that an RPN with anchors for so many levels reads: the coarsest."""
    return dict(list(features.items())[-levels:])


class ChannelsLastHead(nn.Module):
    """A box head that takes [R, P, Q, C], the layout that RoIAlign writes fastest."""

    def __init__(self, head: nn.Module, height: int, width: int) -> None:
        super().__init__()
        self.head = head
        self.dense = type(head) is TwoMLPHead
        if self.dense:  # reorder the weights once, not the features of every frame
            self.head = copy.deepcopy(head)
            weight = head.fc6.weight.unflatten(1, (-1, height, width))
            self.head.fc6.weight = nn.Parameter(weight.permute(0, 2, 3, 1).flatten(1).detach())

    def forward(self, pooled: Tensor) -> Tensor:
        return self.head(pooled if self.dense else pooled.permute(0, 3, 1, 2))


def _require_within_limits(model: FasterRCNN) -> None:
    for setting, flag, value in (
        ("rpn_pre_nms_top_n_test", "--candidates", model.rpn.pre_nms_top_n()),
        ("rpn_post_nms_top_n_test", "--proposals", model.rpn.post_nms_top_n()),
        ("box_detections_per_img", "--detections", model.roi_heads.detections_per_img),
    ):
        if not 0 < value <= MAX_TOP_K:
            raise DetrtError(f"The model's {setting} is {value}. TensorRT takes 1 to {MAX_TOP_K}; set {flag}.")


class FixedFasterRCNN(nn.Module):
    def __init__(self, model: FasterRCNN, classes: int, canvas: Size, ops: Operators) -> None:
        super().__init__()
        _require_within_limits(model)
        heads = model.roi_heads
        self.ops = ops
        self.normalize = Normalize(model.transform.image_mean, model.transform.image_std)
        self.backbone = model.backbone

        blank = torch.zeros(1, 3, canvas[1], canvas[0])
        with torch.no_grad():
            features = features_of(self.backbone, blank)
        generator = model.rpn.anchor_generator
        self.rpn_levels = len(generator.num_anchors_per_location())
        maps = list(rpn_features(features, self.rpn_levels).values())
        (anchors,) = generator(ImageList(blank, [blank.shape[2:]]), maps)
        grids = zip(maps, generator.num_anchors_per_location(), strict=True)
        counts = [level.shape[2] * level.shape[3] * shapes for level, shapes in grids]
        self.propose = Proposals(model.rpn, anchors.split(counts), ops)

        self.pool = read_pooler(heads.box_roi_pool, features, canvas)
        self.pooled_levels = pooled_levels(heads.box_roi_pool, features)[: len(self.pool.scales)]
        self.box_head = ChannelsLastHead(heads.box_head, self.pool.output_height, self.pool.output_width)
        self.box_predictor = heads.box_predictor
        self.decode = BoxDecoder(heads.box_coder, MIN_DETECTION_SIDE)
        candidates = self.propose.nms.max_output * (classes - 1)
        kept = min(heads.detections_per_img, candidates)
        self.nms = BatchedNMS(float(heads.nms_thresh), float(heads.score_thresh), kept)

    def forward(self, image: Tensor, size: Tensor) -> Outputs:
        features = features_of(self.backbone, self.normalize(image, size))
        maps = list(rpn_features(features, self.rpn_levels).values())
        proposals, count = self.propose(maps, size)  # [B, R, 4], [B]
        pooled = self.ops.roi_align(self.pool, proposals, [features[name] for name in self.pooled_levels])
        logits, deltas = self.box_predictor(self.box_head(pooled.flatten(0, 1)))

        batch, slots = proposals.shape[:2]
        scores = logits.float().softmax(-1).view(batch, slots, -1).transpose(1, 2)[:, 1:]  # no background
        deltas = deltas.float().view(batch, slots, -1, 4).transpose(1, 2)[:, 1:]  # [B, classes, R, 4]
        boxes, large = self.decode(deltas, xyxy_to_cxcywh(proposals)[:, None], size)
        real = torch.arange(slots, dtype=torch.int32, device=count.device) < count[:, None, None]
        boxes, scores, groups, count = self.ops.nms(self.nms, boxes, torch.where(large & real, scores, MASKED))
        return boxes, scores, groups + 1, count
