"""DETR's mask head, with fixed shapes (Carion et al., 2020, section 4.4). Module names follow the original's.

M is the number of queries that get a mask.
"""

from torch import Tensor, nn
from torchvision.models import ResNet

from detrt.core.manifest import MASK_STRIDE, Panoptic
from detrt.export.layers import take_rows, valid_cells
from detrt.families.detr.network import Detr, DetrConfig

MASK_THRESHOLD = 0.5


class AttentionMap(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q_linear = nn.Linear(width, width)
        self.k_linear = nn.Linear(width, width)

    def forward(self, queries: Tensor, memory: Tensor, mask: Tensor) -> Tensor:
        """[B, M, heads * S]: one softmax spans all the heads."""
        scale = (queries.shape[2] // self.heads) ** -0.5
        q = (self.q_linear(queries) * scale).unflatten(2, (self.heads, -1)).transpose(1, 2)  # [B, heads, M, d]
        k = self.k_linear(memory).unflatten(2, (self.heads, -1)).permute(0, 2, 3, 1)  # [B, heads, d, S]
        return (q @ k + mask).transpose(1, 2).flatten(2).softmax(-1)


def _add_to_each(each: Tensor, shared: Tensor) -> Tensor:
    """[B * M, C, H, W] plus [B, C, H, W]."""
    return (each.unflatten(0, (len(shared), -1)) + shared[:, None]).flatten(0, 1)


class MaskHead(nn.Module):
    """Whatever is the same for every query is computed once: a third of the original's work."""

    def __init__(self, width: int, heads: int, stages: list[int]) -> None:
        super().__init__()
        channels = [width + heads, width + heads, *(width >> halvings for halvings in (1, 2, 3, 4))]
        for number in range(1, 6):
            self.add_module(f"lay{number}", nn.Conv2d(channels[number - 1], channels[number], 3, padding=1))
            self.add_module(f"gn{number}", nn.GroupNorm(min(8, channels[number]), channels[number]))
        for number, stage in enumerate(stages, 1):
            self.add_module(f"adapter{number}", nn.Conv2d(stage, channels[number + 1], 1))
        self.out_lay = nn.Conv2d(channels[-1], 1, 3, padding=1)

    def forward(self, features: Tensor, attention: Tensor, stages: list[Tensor]) -> Tensor:
        """From features [B, width, h, w], attention [B * M, heads, h, w] and ever finer stages, to logits."""
        width = features.shape[1]
        shared = nn.functional.conv2d(features, self.lay1.weight[:, :width], self.lay1.bias, padding=1)
        own = nn.functional.conv2d(attention, self.lay1.weight[:, width:], padding=1)
        x = self.gn1(_add_to_each(own, shared)).relu()
        x = self.gn2(self.lay2(x)).relu()
        for number, stage in enumerate(stages, 1):
            adapter = self.get_submodule(f"adapter{number}")
            convolution = self.get_submodule(f"lay{number + 2}")
            norm = self.get_submodule(f"gn{number + 2}")
            x = _add_to_each(nn.functional.interpolate(x, stage.shape[2:]), adapter(stage))
            x = norm(convolution(x)).relu()
        return self.out_lay(x)


class PanopticDetr(Detr):
    def __init__(self, config: DetrConfig, resnet: ResNet, panoptic: Panoptic) -> None:
        super().__init__(config, resnet)
        self.panoptic = panoptic
        heads = config.encoder.heads
        self.bbox_attention = AttentionMap(config.width, heads)
        self.mask_head = MaskHead(config.width, heads, [resnet.fc.in_features >> halvings for halvings in (1, 2, 3)])

    def forward(self, image: Tensor, size: Tensor) -> tuple[Tensor, ...]:
        logits, cxcywh, masks = self.segment(self.normalize(image, size), size)
        boxes, scores, classes, count = self.select(logits, cxcywh, size)
        winners, areas = self.compete(masks, scores, size)
        return boxes, scores, classes, count, winners, areas

    def masked_queries(self, logits: Tensor, size: Tensor) -> Tensor:
        """[B, M]: the indices of the queries that get a mask, best first."""
        return self.rank(logits, size).queries[:, : self.panoptic.queries]

    def segment(self, pixels: Tensor, size: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `predict`, and then the mask logits [B, M, H / 4, W / 4] of the best queries, best first."""
        *stages, last = self.stages(pixels)
        features = self.input_projection(last)
        memory, position, mask = self.relate(features, size, pixels.shape[2] // last.shape[2])
        x = self.decode(memory, position, mask)
        logits, cxcywh = self.read_out(x)
        best = take_rows(x, self.masked_queries(logits, size))
        attention = self.bbox_attention(best, memory, mask).view(-1, self.bbox_attention.heads, *last.shape[2:])
        masks = self.mask_head(features, attention, stages[::-1])
        return logits, cxcywh, masks.view(len(pixels), -1, *masks.shape[2:]).float()

    def compete(self, masks: Tensor, scores: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
        """The confident query that wins each cell [B, h, w], and the cells that each would cover alone [B, M]."""
        scores = scores[:, : self.panoptic.queries, None, None]
        claims = masks.sigmoid() * (scores * (scores > self.panoptic.threshold).float())
        columns, rows = valid_cells(size, masks.shape[3], masks.shape[2], MASK_STRIDE)
        covered = (claims >= MASK_THRESHOLD).float() * (rows[:, None, :, None] * columns[:, None, None])
        return claims.argmax(1).int(), covered.sum((2, 3)).int()
