"""The default student's backbone: the first stages of MobileNetV3-Large, without squeeze-and-excitation.

That layer pools over the whole picture, so a network that has it computes something else on a crop than on a frame.
"""

from collections.abc import Iterable, Mapping

import torch
import torchvision
from torch import Tensor, nn
from torchvision.ops import SqueezeExcitation

from detrt.core.errors import DetrtError
from detrt.export import hub
from detrt.export.checkpoints import State

IMAGENET_WEIGHTS = "timm/mobilenetv3_large_100.ra_in1k"
TITLE = "trimmed MobileNetV3 FPN"

# The block that ends each stride, and its channels.
LAST_BLOCKS = {4: 3, 8: 6, 16: 12, 32: 15}
CHANNELS = {4: 24, 8: 40, 16: 112, 32: 160}

_TIMM_STAGES = (1, 2, 3, 4, 2, 3)  # the blocks in each


def _stages(stride: int) -> nn.Sequential:
    return torchvision.models.mobilenet_v3_large().features[: LAST_BLOCKS[stride] + 1]


def _gates(body: nn.Sequential) -> list[tuple[nn.Sequential, int]]:
    """Each block that has a squeeze-and-excitation, and its place there."""
    blocks = [part.block for part in body[1:]]
    return [(block, place) for block in blocks for place, layer in enumerate(block) if type(layer) is SqueezeExcitation]


def untrained(stride: int) -> nn.Sequential:
    """The stages up to this stride."""
    body = _stages(stride)
    for block, place in _gates(body):
        block[place] = nn.Identity()
    return body


def strides_in(state: State, lateral_channels: Iterable[int]) -> list[int] | None:
    """Those of its pyramid, if these are the tensors of a Faster R-CNN on this backbone."""
    strides_by_channels = {channels: stride for stride, channels in CHANNELS.items()}
    strides = [strides_by_channels.get(channels, 0) for channels in lateral_channels]
    is_ungated = "backbone.body.4.block.3.0.weight" in state and "backbone.body.4.block.2.fc1.weight" not in state
    return strides if is_ungated and strides and all(strides) else None


def imagenet_state() -> Mapping[str, Tensor]:
    from safetensors.torch import load_file

    try:
        return load_file(hub.weights(IMAGENET_WEIGHTS))
    except DetrtError as error:
        reason = str(error).partition("\n")[0]
        cure = f"Copy {IMAGENET_WEIGHTS} into this machine's Hugging Face cache, or give a checkpoint as --student."
        raise DetrtError(f"{reason}\n{cure}") from error


def _load_timm(body: nn.Sequential, state: Mapping[str, Tensor]) -> None:
    """timm has the same layers as torchvision, under other names."""

    def load(layer: nn.Module, prefix: str) -> None:
        layer.load_state_dict({name: state[f"{prefix}.{name}"] for name in layer.state_dict()})

    def load_pair(pair: nn.Sequential, convolution: str, norm: str) -> None:
        load(pair[0], convolution)
        load(pair[1], norm)
        pair[1].eps = 1e-5

    load_pair(body[0], "conv_stem", "bn1")
    prefixes = [f"blocks.{stage}.{block}" for stage, count in enumerate(_TIMM_STAGES) for block in range(count)]
    for part, prefix in zip(body[1:], prefixes, strict=False):
        pairs = [layer for layer in part.block if type(layer) is not SqueezeExcitation]
        names = ("conv_pw", "conv_dw", "conv_pwl") if len(pairs) == 3 else ("conv_dw", "conv_pw")
        for number, (pair, name) in enumerate(zip(pairs, names, strict=True), 1):
            load_pair(pair, f"{prefix}.{name}", f"{prefix}.bn{number}")
        for gate in part.block:
            if type(gate) is SqueezeExcitation:
                load(gate.fc1, f"{prefix}.se.conv_reduce")
                load(gate.fc2, f"{prefix}.se.conv_expand")


@torch.no_grad()
def pretrained(stride: int, frames: Iterable[Tensor]) -> nn.Sequential:
    """With ImageNet's weights. Each gate's mean on these normalised frames goes into the next layer's weights."""
    body = _stages(stride).eval()
    _load_timm(body, imagenet_state())
    seen: dict[nn.Module, list[Tensor]] = {}
    for block, place in _gates(body):
        activation = block[place].scale_activation
        activation.register_forward_hook(lambda layer, _, gains: seen.setdefault(layer, []).append(gains))
    for pixels in frames:
        body(pixels)
    for block, place in _gates(body):
        block[place + 1][0].weight *= torch.cat(seen[block[place].scale_activation]).mean(0)
        block[place] = nn.Identity()
    return body
