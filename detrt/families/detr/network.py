"""DETR for inference, with fixed shapes (Carion et al., 2020). Module names follow the Hub's."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torchvision.models import ResNet

from detrt.core.operators import MASKED
from detrt.export.colours import IMAGENET_MEAN, IMAGENET_STD
from detrt.export.layers import Normalize, corners_of, cxcywh_to_xyxy, take_rows, valid_cells
from detrt.export.ops import Outputs
from detrt.export.queries import RankedQueries, rank_by_softmax


class LayerStack(NamedTuple):
    """The size of an encoder or a decoder."""

    layers: int
    heads: int  # of attention
    hidden: int  # the feed-forward width


@dataclass(frozen=True)
class DetrConfig:
    classes: int  # without the no-object slot
    queries: int
    detections: int
    width: int
    encoder: LayerStack
    decoder: LayerStack
    mean: tuple[float, ...] = IMAGENET_MEAN
    std: tuple[float, ...] = IMAGENET_STD
    norm_each_layer: bool = False  # transformers' decoder does with `auxiliary_loss`, even for inference
    box_format: str = "cxcywh"  # what the box head learnt to give


class Attention(nn.Module):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.q_proj = nn.Linear(width, width)
        self.k_proj = nn.Linear(width, width)
        self.v_proj = nn.Linear(width, width)
        self.out_proj = nn.Linear(width, width)

    def forward(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        # MatMul-Softmax-MatMul with Q scaled first: the form that TensorRT fuses and FP16 survives.
        scale = (query.shape[2] // self.heads) ** -0.5
        q = (self.q_proj(query) * scale).unflatten(2, (self.heads, -1)).transpose(1, 2)  # [B, heads, Q, d]
        k = self.k_proj(key).unflatten(2, (self.heads, -1)).permute(0, 2, 3, 1)  # [B, heads, d, S]
        v = self.v_proj(value).unflatten(2, (self.heads, -1)).transpose(1, 2)  # [B, heads, S, d]
        logits = q @ k if mask is None else q @ k + mask
        return self.out_proj((logits.softmax(-1) @ v).transpose(1, 2).flatten(2))


class EncoderLayer(nn.Module):
    def __init__(self, width: int, stack: LayerStack) -> None:
        super().__init__()
        self.self_attn = Attention(width, stack.heads)
        self.self_attn_layer_norm = nn.LayerNorm(width)
        self.fc1 = nn.Linear(width, stack.hidden)
        self.fc2 = nn.Linear(stack.hidden, width)
        self.final_layer_norm = nn.LayerNorm(width)

    def attend_to_self(self, x: Tensor, position: Tensor, mask: Tensor | None = None) -> Tensor:
        placed = x + position
        return self.self_attn_layer_norm(x + self.self_attn(placed, placed, x, mask))

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.final_layer_norm(x + self.fc2(self.fc1(x).relu()))

    def forward(self, x: Tensor, position: Tensor, mask: Tensor) -> Tensor:
        return self.feed_forward(self.attend_to_self(x, position, mask))


class DecoderLayer(EncoderLayer):
    def __init__(self, width: int, stack: LayerStack) -> None:
        super().__init__(width, stack)
        self.encoder_attn = Attention(width, stack.heads)
        self.encoder_attn_layer_norm = nn.LayerNorm(width)

    def decode(self, x: Tensor, queries: Tensor, keys: Tensor, memory: Tensor, mask: Tensor) -> Tensor:
        x = self.attend_to_self(x, queries)
        x = self.encoder_attn_layer_norm(x + self.encoder_attn(x + queries, keys, memory, mask))
        return self.feed_forward(x)


def sine_position(valid: Tensor, features: int) -> Tensor:
    """[B, L] of 0 and 1 to [B, L, features]. The valid cells span 2π, however much padding follows."""
    steps = torch.arange(1, valid.shape[1] + 1, dtype=torch.float32, device=valid.device)
    angle = steps * valid / (valid.sum(1, keepdim=True) + 1e-6) * (2 * math.pi)
    period = 10000 ** (torch.arange(0, features, 2, dtype=torch.float32, device=valid.device) / features)
    phase = angle[..., None] / period
    return torch.stack([phase.sin(), phase.cos()], 3).flatten(2)


class Detr(nn.Module):
    def __init__(self, config: DetrConfig, resnet: ResNet) -> None:
        super().__init__()
        self.config = config
        width = config.width
        self.normalize = Normalize(config.mean, config.std)
        self.backbone = nn.ModuleDict(list(resnet.named_children())[:-2])
        self.input_projection = nn.Conv2d(resnet.fc.in_features, width, 1)
        self.encoder = nn.ModuleList(EncoderLayer(width, config.encoder) for _ in range(config.encoder.layers))
        self.decoder = nn.ModuleList(DecoderLayer(width, config.decoder) for _ in range(config.decoder.layers))
        self.decoder_norm = nn.LayerNorm(width)
        self.query_position_embeddings = nn.Embedding(config.queries, width)
        self.class_labels_classifier = nn.Linear(width, config.classes + 1)
        self.bbox_predictor = nn.ModuleList(nn.Linear(width, out) for out in (width, width, 4))

    def forward(self, image: Tensor, size: Tensor) -> Outputs:
        logits, cxcywh = self.predict(self.normalize(image, size), size)
        return self.select(logits, cxcywh, size)

    def predict(self, pixels: Tensor, size: Tensor) -> tuple[Tensor, Tensor]:
        """From normalised, zero-padded pixels [B, 3, H, W] to each query's logits and relative cxcywh box."""
        memory, position, mask = self.encode(pixels, size)
        return self.read_out(self.decode(memory, position, mask))

    def read_out(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """From the decoder's result [..., Q, width]."""
        logits = self.class_labels_classifier(x)
        for layer in self.bbox_predictor[:-1]:
            x = layer(x).relu()
        return logits.float(), self.as_cxcywh(self.bbox_predictor[-1](x).float().sigmoid())

    def as_cxcywh(self, boxes: Tensor) -> Tensor:
        """From the box head's own format."""
        if self.config.box_format == "cxcywh":
            return boxes
        corner, rest = boxes.split(2, -1)
        sides = rest if self.config.box_format == "xywh" else (rest - corner).relu()
        return torch.cat([corner + 0.5 * sides, sides], -1)

    def select(self, logits: Tensor, cxcywh: Tensor, size: Tensor) -> Outputs:
        """Each query's best real class, best query first."""
        best = self.rank(logits, size)
        xyxy = cxcywh_to_xyxy(cxcywh) * corners_of(size)
        return take_rows(xyxy, best.queries), best.scores, best.classes, best.counts

    def rank(self, logits: Tensor, size: Tensor) -> RankedQueries:
        return rank_by_softmax(logits, size, self.config.detections)

    def encode(self, pixels: Tensor, size: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        features = self.stages(pixels)[-1]
        return self.relate(self.input_projection(features), size, pixels.shape[2] // features.shape[2])

    def stages(self, pixels: Tensor) -> list[Tensor]:
        """The results of the backbone's four stages."""
        features = [pixels]
        for layer in self.backbone.values():
            features.append(layer(features[-1]))
        return features[-4:]

    def relate(self, features: Tensor, size: Tensor, stride: int) -> tuple[Tensor, Tensor, Tensor]:
        """The encoder: its result, the position encoding, and the mask of the padding."""
        height, width = features.shape[2:]
        x = features.flatten(2).transpose(1, 2)  # [B, S, width]

        columns, rows = valid_cells(size, width, height, stride)
        half = self.config.width // 2
        along_y = sine_position(rows, half)[:, :, None].expand(-1, -1, width, -1)
        along_x = sine_position(columns, half)[:, None].expand(-1, height, -1, -1)
        position = torch.cat([along_y, along_x], 3).flatten(1, 2).to(x.dtype)  # [B, S, width]
        padding = 1 - (rows[:, :, None] * columns[:, None]).flatten(1)
        mask = (padding * MASKED)[:, None, None].to(x.dtype)  # [B, 1, 1, S]
        for layer in self.encoder:
            x = layer(x, position, mask)
        return x, position, mask

    def decode(self, memory: Tensor, position: Tensor, mask: Tensor) -> Tensor:
        return self.decoder_norm(self.decode_each(memory, position, mask)[-1])

    def decode_each(self, memory: Tensor, position: Tensor, mask: Tensor) -> list[Tensor]:
        """The state after each layer, before the last normalisation."""
        queries = self.query_position_embeddings.weight.expand(len(memory), -1, -1)
        keys = memory + position
        states = [torch.zeros_like(queries)]
        for layer in self.decoder:
            x = layer.decode(states[-1], queries, keys, memory, mask)
            states.append(self.decoder_norm(x) if self.config.norm_each_layer else x)
        return states[1:]
