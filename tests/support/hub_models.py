"""transformers' newer detectors with seeded weights: small for the tests, and at their published sizes for benchmarks.

`python -m tests.support.hub_models` trains the small D-FINE in tests/data on generated shapes, in some minutes.
"""

from pathlib import Path

import cv2
import torch
import transformers
from torch import nn

from detrt.core.files import SAMPLE_PHOTO
from detrt.export.layers import xyxy_to_cxcywh
from tests.support import shapes

TRAINED_D_FINE = Path(__file__).parents[1] / "data" / "d-fine-shapes"


def _hgnet(stem, inputs, middles, outputs, layers, stages):
    return {
        "model_type": "hgnet_v2",
        "stem_channels": [3, *stem],
        "hidden_sizes": outputs,
        "stage_in_channels": inputs,
        "stage_mid_channels": middles,
        "stage_out_channels": outputs,
        "stage_num_blocks": [1, 1, 2, 1],
        "stage_numb_of_layers": [layers] * 4,
        "use_learnable_affine_block": True,
        "out_indices": stages,
    }


def _resnet(widths, depth, stages, kind="resnet", layer_type="basic"):
    depths = [depth] * 4 if isinstance(depth, int) else depth
    stem = min(widths[0], 64)
    settings = {"embedding_size": stem, "hidden_sizes": widths, "depths": depths, "layer_type": layer_type}
    return {"model_type": kind, **settings, "out_indices": stages}


def _hybrid(width, channels, strides, layers, **settings):
    """RT-DETR's encoder and decoder, which D-FINE and DEIMv2 share."""
    levels = len(channels)
    return {
        "encoder_hidden_dim": width,
        "d_model": width,
        "encoder_ffn_dim": 4 * width,
        "decoder_ffn_dim": 4 * width,
        "encoder_in_channels": channels,
        "decoder_in_channels": [width] * levels,
        "feat_strides": strides,
        "num_feature_levels": levels,
        "encode_proj_layers": [levels - 1],
        "decoder_layers": layers,
        **settings,
    }


def _stretching(processor, side, **settings):
    return processor, {"size": {"height": side, "width": side}, **settings}


def _scaling(processor, short_side, long_side):
    return processor, {"size": {"shortest_edge": short_side, "longest_edge": long_side}}


def _published():
    """The smallest of each kind, by the sizes in its makers' configurations."""
    b0 = _hgnet([16, 16], [16, 64, 256, 512], [16, 32, 64, 128], [64, 256, 512, 1024], 3, [3, 4])
    nano = _hybrid(128, [512, 1024], [16, 32], 3, backbone_config=b0, hidden_expansion=0.34, depth_mult=0.5)
    nano |= {"decoder_n_points": [6, 6], "num_labels": 80}
    r18 = _resnet([64, 128, 256, 512], 2, [2, 3, 4], "rt_detr_resnet")
    rt_detr = _hybrid(256, [128, 256, 512], [8, 16, 32], 3, backbone_config=r18, hidden_expansion=0.5, num_labels=80)
    r50 = {"widths": [256, 512, 1024, 2048], "depth": [3, 4, 6, 3], "layer_type": "bottleneck"}
    on_r50 = {"backbone_config": _resnet(**r50, stages=[4]), "num_labels": 91, "num_queries": 300}
    dino = {"model_type": "rf_detr_dinov2", "hidden_size": 384, "num_attention_heads": 6, "out_indices": [3, 6, 9, 12]}
    dino |= {"image_size": 384, "patch_size": 16, "num_windows": 2}
    vit = {"model_type": "lw_detr_vit", "hidden_size": 192, "num_hidden_layers": 6, "out_indices": [2, 4, 6]}
    vit |= {"window_block_indices": [0, 2, 4], "image_size": 1024}
    light = {"num_labels": 91, "decoder_n_points": 2}
    at_640 = _stretching("RTDetr", 640)
    return {
        "d_fine": (nano, at_640),
        "deimv2": (nano | {"encoder_has_trailing_conv": False}, at_640),
        "rt_detr": (rt_detr, at_640),
        "rt_detr_v2": (rt_detr, at_640),
        "rf_detr": (light | {"backbone_config": dino, "decoder_layers": 2}, _stretching("RfDetr", 384)),
        "lw_detr": (
            light | {"backbone_config": vit, "projector_scale_factors": [1.0], "num_queries": 100},
            _stretching("DeformableDetr", 640),
        ),
        "conditional_detr": (on_r50, _scaling("ConditionalDetr", 800, 1333)),
        "dab-detr": (on_r50, _scaling("ConditionalDetr", 800, 1333)),
        "deformable_detr": (
            on_r50 | {"backbone_config": _resnet(**r50, stages=[2, 3, 4])},
            _scaling("DeformableDetr", 800, 1333),
        ),
    }


def _small():
    counts = {"num_labels": 3, "num_queries": 30}
    heads = {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
    hgnet = _hgnet([8, 16], [16, 24, 32, 48], [8, 16, 16, 16], [24, 32, 48, 64], 2, [2, 3])
    d_fine = _hybrid(32, [32, 48], [8, 16], 2, backbone_config=hgnet, hidden_expansion=0.5, depth_mult=0.34)
    d_fine |= counts | heads | {"decoder_n_points": [3, 3], "max_num_bins": 16, "num_denoising": 20}
    resnet = _resnet([8, 16, 24, 32], 1, [3, 4], "rt_detr_resnet")
    rt_detr = _hybrid(32, [24, 32], [16, 32], 2, backbone_config=resnet, hidden_expansion=0.5) | counts | heads
    plain = counts | heads | {"backbone_config": _resnet([8, 16, 24, 32], 1, [4]), "encoder_layers": 1}
    plain |= {"decoder_layers": 2, "d_model": 32, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
    vit = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 2, "out_indices": [1, 2]}
    dino = vit | {"model_type": "rf_detr_dinov2", "image_size": 98, "patch_size": 14, "num_windows": 2}
    vit |= {"model_type": "lw_detr_vit", "window_block_indices": [0], "num_windows": 4}
    light = counts | {"d_model": 32, "decoder_layers": 2, "decoder_ffn_dim": 64, "group_detr": 2, "c2f_num_blocks": 1}
    light |= {"decoder_self_attention_heads": 4, "decoder_cross_attention_heads": 4}
    dab = {name: value for name, value in plain.items() if name != "d_model"} | {"hidden_size": 32}
    at_128 = _stretching("RTDetr", 128)
    return {
        "d_fine": (d_fine, at_128),
        "deimv2": (d_fine, at_128),
        "rt_detr": (rt_detr, at_128),
        "rt_detr_v2": (rt_detr | {"decoder_n_levels": 2}, at_128),
        "rf_detr": (light | {"backbone_config": dino}, _stretching("RfDetr", 140)),
        "lw_detr": (
            light | {"backbone_config": vit, "projector_scale_factors": [1.0]},
            _stretching("DeformableDetr", 128),
        ),
        "conditional_detr": (plain, _scaling("ConditionalDetr", 128, 192)),
        "dab-detr": (dab, _scaling("ConditionalDetr", 128, 192)),
        "deformable_detr": (
            plain | {"backbone_config": _resnet([8, 16, 24, 32], 1, [3, 4]), "num_feature_levels": 3},
            _scaling("DeformableDetr", 128, 192),
        ),
        "table-transformer": (plain, _scaling("Detr", 128, 192)),
    }


PUBLISHED = _published()
SMALL = _small()


def untrained(model_type, sizes=SMALL, **changes):
    """A model as transformers initialises it, and its image processor."""
    settings, (processor, processing) = sizes[model_type]
    settings = settings | changes
    backbone = transformers.AutoConfig.for_model(**settings["backbone_config"])
    config = transformers.AutoConfig.for_model(model_type, **settings | {"backbone_config": backbone})
    torch.manual_seed(0)
    model = transformers.AutoModelForObjectDetection.from_config(config)
    return model.eval(), getattr(transformers, f"{processor}ImageProcessor")(**processing)


@torch.no_grad()
def seeded(model_type, sizes=SMALL, **changes):
    """Each layer is scaled on a photo, so that results depend on the frame and scores spread from 0 to about 0.6."""
    model, processor = untrained(model_type, sizes, **changes)
    for name, tensor in model.state_dict().items():
        if tensor.ndim == 1 and name.endswith((".weight", ".bias", ".scale")):  # an export drops zeros and ones
            tensor += 0.05 * torch.randn_like(tensor)
    scaled = set()

    def rescale(name, layer, inputs, _):
        is_class_head = "class" in name or "score_head" in name
        if layer.weight not in scaled:
            scaled.add(layer.weight)
            nn.init.normal_(layer.weight)
            spread = 0.7 if is_class_head else 0.2 if "bbox" in name else 0.5 if layer.weight.ndim == 2 else 1.0
            bias, layer.bias = layer.bias, None
            layer.weight *= spread / layer.forward(*inputs).square().mean().sqrt().clamp(min=1e-2)
            layer.bias = bias
            if is_class_head:
                bias.fill_(-2)
        return layer.forward(*inputs)

    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Conv2d | nn.Linear)}
    hooks = [
        layer.register_forward_hook(lambda *arguments, name=name: rescale(name, *arguments))
        for name, layer in layers.items()
    ]
    for table in model.modules():
        if isinstance(table, nn.Embedding):
            nn.init.normal_(table.weight, std=0.5)
    model(**processor(cv2.imread(str(SAMPLE_PHOTO))[..., ::-1].copy(), return_tensors="pt"))
    for hook in hooks:
        hook.remove()
    if sizes is PUBLISHED and model_type in ("conditional_detr", "dab-detr"):
        _keep_queries_apart(layers)
    return model, processor


def _keep_queries_apart(layers):
    """These queries differ only by position, which twelve random layers would average away."""
    for name, layer in layers.items():
        if "decoder" in name and "pos" in name.rpartition(".")[2]:
            layer.weight *= 4
        starts_the_queries = "decoder.layers.0" in name and "self_attn" not in name
        if name.endswith(("o_proj", "out_proj", "output_proj", "fc2")) and not starts_the_queries:
            layer.weight *= 0.1
            layer.bias *= 0.1


def saved(folder, model, processor):
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def train(model_type, steps=1200, batch=8, rate=4e-3, **changes):
    names = dict(enumerate(shapes.LABELS[1:]))
    model, processor = untrained(model_type, id2label=names, **changes)
    optimiser = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, rate, total_steps=steps, pct_start=0.1)
    model.train()
    for step in range(steps):
        scenes = [shapes.scene(10_000 + batch * step + number, (160, 128)) for number in range(batch)]
        pixels = processor([image[..., ::-1].copy() for image, _, _ in scenes], return_tensors="pt")["pixel_values"]
        labels = [
            {
                "boxes": xyxy_to_cxcywh(torch.tensor(xyxy)) / torch.tensor([160, 128] * 2),
                "class_labels": torch.tensor(kinds - 1),
            }
            for _, xyxy, kinds in scenes
        ]
        loss = model(pixels, labels=labels).loss
        optimiser.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        schedule.step()
        if step % 100 == 0:
            print(f"step {step} of {steps}: loss {loss.item():.2f}", flush=True)
    return model.eval(), processor


if __name__ == "__main__":
    saved(TRAINED_D_FINE, *train("d_fine", freeze_backbone_batch_norms=False))
