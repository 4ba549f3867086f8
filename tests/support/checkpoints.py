"""Small models, saved as other people save them."""

import copy

import torch
import transformers
from torch import nn

from detrt.export.checkpoints import renamed
from detrt.export.colours import IMAGENET_MEAN, IMAGENET_STD

SMALL = {"d_model": 64, "encoder_layers": 2, "decoder_layers": 3, "encoder_ffn_dim": 48, "decoder_ffn_dim": 80}
SMALL |= {"num_queries": 17, "encoder_attention_heads": 4, "decoder_attention_heads": 4}
LABELS = {0: "Äpfel", 1: "猫", 2: "c"}


class Wrapper(nn.Module):
    def __init__(self, inner, call):
        super().__init__()
        self.inner, self.call = inner, call

    def forward(self, images):
        return self.call(self.inner, images)


def small_detr(**options):
    torch.manual_seed(0)
    model = transformers.DetrForObjectDetection(transformers.DetrConfig(**SMALL | options, id2label=LABELS)).eval()
    for name, tensor in model.state_dict().items():  # so that no two tensors could be mixed up unnoticed
        if "backbone" not in name:
            tensor.add_(torch.randn_like(tensor) * 0.1)
        elif tensor.ndim == 1:
            tensor.uniform_(0.4, 0.6) if name.endswith(("weight", "var")) else tensor.uniform_(-0.1, 0.1)
    return model


def original_format(model):
    """The tensors as facebookresearch/detr names and fuses them."""
    state = renamed(
        model.state_dict(),
        {
            r"^model\.backbone\.model": "backbone.0.body",
            r"^model\.decoder\.layernorm": "transformer.decoder.norm",
            r"^model\.(en|de)coder": r"transformer.\1coder",
            "^model.input_projection": "input_proj",
            "^model.query_position_embeddings": "query_embed",
            "^class_labels_classifier": "class_embed",
            "^bbox_predictor": "bbox_embed",
            r"(mlp\.)?fc(\d)": r"linear\2",
            "self_attn_layer_norm": "norm1",
            "encoder_attn_layer_norm": "norm2",
            r"(transformer\.encoder.*)final_layer_norm": r"\1norm2",
            "final_layer_norm": "norm3",
            "encoder_attn": "multihead_attn",
            r"\.o_proj": ".out_proj",
        },
    )
    for name in [name for name in state if ".q_proj." in name]:
        parts = [state.pop(name.replace("q_proj", f"{letter}_proj")) for letter in "qkv"]
        state[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
    return state


MEAN, STD = torch.tensor(IMAGENET_MEAN), torch.tensor(IMAGENET_STD)


@torch.no_grad()
def trained_with(model, normalise="once", pixel_range=1, channel_order="rgb"):
    """A copy of the tiny model whose first layer undoes that preprocessing, so that it works with no other."""
    model = copy.deepcopy(model)
    convolution, norm, _ = model.backbone.body["0"]
    mean, std = MEAN, STD  # of the standard input, by the network's channels
    if channel_order == "bgr":
        convolution.weight.copy_(convolution.weight.flip(1))
        mean, std = MEAN.flip(0), STD.flip(0)
    scale, shift = torch.ones(3), torch.zeros(3)  # a pixel is scale * input + shift
    for _ in range(["none", "once", "twice"].index(normalise)):
        scale, shift = scale * STD, shift + scale * MEAN
    scale, shift = scale / pixel_range / std, (shift / pixel_range - mean) / std
    norm.running_mean -= (convolution.weight * shift.view(1, 3, 1, 1)).sum((1, 2, 3))
    convolution.weight *= scale.view(1, 3, 1, 1)
    return model
