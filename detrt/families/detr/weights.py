"""Builds our DETR from a state dict of transformers, old or new, or of the original repository."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from detrt.core.errors import DetrtError
from detrt.core.manifest import Panoptic
from detrt.core.operators import MAX_TOP_K
from detrt.export.backbones import resnet_like, set_epsilon
from detrt.export.checkpoints import State, count_of, load_strictly, renamed, shape_of
from detrt.export.settings import Choices
from detrt.families.detr.mask_head import PanopticDetr
from detrt.families.detr.network import Detr, DetrConfig, LayerStack
from detrt.families.identify import unsupported

BOX_FORMAT_KEY = "detrt_box_format"  # in the configuration that `detrt finetune` saves
MASK_QUERIES = 32
SEGMENT_THRESHOLD = 0.85  # the paper's
COCO_STUFF = range(91, 250)  # the published panoptic models have 250 classes, and the things end at 90

_NAMES = {
    # transformers
    r"^model\.backbone\.(conv_encoder\.)?model\.(_backbone\.)?": "backbone.",
    r"^model\.decoder\.layernorm\.": "decoder_norm.",
    r"^model\.": "",
    r"\.o_proj\.": ".out_proj.",
    r"\.mlp\.": ".",
    # its mask head
    r"^bbox_attention\.([qk])_proj": r"bbox_attention.\1_linear",
    r"^mask_head\.conv([12])\.conv": r"mask_head.lay\1",
    r"^mask_head\.conv([12])\.norm": r"mask_head.gn\1",
    **{rf"\.fpn_stages\.{i}\.fpn_adapter": f".adapter{i + 1}" for i in range(3)},
    **{rf"\.fpn_stages\.{i}\.refine\.conv": f".lay{i + 3}" for i in range(3)},
    **{rf"\.fpn_stages\.{i}\.refine\.norm": f".gn{i + 3}" for i in range(3)},
    r"^mask_head\.output_conv": "mask_head.out_lay",
    # its own ResNet, where timm's is not used
    r"^backbone\.embedder\.embedder\.convolution": "backbone.conv1",
    r"^backbone\.embedder\.embedder\.normalization": "backbone.bn1",
    **{rf"^backbone\.encoder\.stages\.{i}\.layers": f"backbone.layer{i + 1}" for i in range(4)},
    **{rf"\.layer\.{i}\.convolution": f".conv{i + 1}" for i in range(3)},
    **{rf"\.layer\.{i}\.normalization": f".bn{i + 1}" for i in range(3)},
    r"\.shortcut\.convolution": ".downsample.0",
    r"\.shortcut\.normalization": ".downsample.1",
    # the original repository
    r"^backbone\.0\.body\.": "backbone.",
    r"^transformer\.decoder\.norm\.": "decoder_norm.",
    r"^transformer\.": "",
    r"\.multihead_attn\.": ".encoder_attn.",
    r"\.linear([12])\.": r".fc\1.",
    r"\.norm1\.": ".self_attn_layer_norm.",
    r"^(decoder\..*)\.norm2\.": r"\1.encoder_attn_layer_norm.",
    r"\.norm[23]\.": ".final_layer_norm.",
    r"^input_proj\.": "input_projection.",
    r"^query_embed\.": "query_position_embeddings.",
    r"^class_embed\.": "class_labels_classifier.",
    r"^bbox_embed\.": "bbox_predictor.",
    # both
    r"^(encoder|decoder|bbox_predictor)\.layers\.": r"\1.",
}
_SUPPORTED = {
    "activation_function": ("relu",),
    "position_embedding_type": ("sine",),
    "position_embedding": ("sine", "v2"),
    "pre_norm": (False,),
}
_SUPPORTED_IN_BACKBONE = {
    "downsample_in_bottleneck": (False,),
    "downsample_in_first_stage": (False,),
    "hidden_act": ("relu",),
}


def _require_supported(table: Mapping[str, Any], supported: Mapping[str, tuple[Any, ...]], source: str) -> None:
    """Refuses what has plain DETR's tensors but computes something else."""
    for key, values in supported.items():
        if table.get(key, values[0]) not in values:
            raise unsupported(source, f"a DETR with {key} {table[key]!r}")


def transformers_settings(configuration: Mapping[str, Any], source: str) -> dict[str, Any]:
    """A transformers configuration as a saved one. It dilates only timm's backbones, lately by their stride."""
    kind = configuration.get("model_type", "detr")
    if kind != "detr":
        raise unsupported(source, f"a {kind} model")
    if backbone := configuration.get("backbone_config"):
        _require_supported(backbone, _SUPPORTED_IN_BACKBONE, source)
        return {**configuration, "dilation": backbone.get("output_stride") == 16}
    return dict(configuration)


def is_dilated(model: nn.Module) -> bool:
    """Whether its backbone is DC5."""
    return any(getattr(part, "dilation", None) == (2, 2) for part in model.modules())


def _split_fused(state: State) -> State:
    """`nn.MultiheadAttention` keeps the projections of Q, K and V in one tensor."""
    result: State = {}
    for name, tensor in state.items():
        module, fused, kind = name.partition("in_proj_")
        if not fused:
            result[name] = tensor
            continue
        for letter, part in zip("qkv", tensor.chunk(3), strict=True):
            result[f"{module}{letter}_proj.{kind}"] = part
    return result


def build_detr(state: State, source: str, choices: Choices) -> tuple[Detr, str]:
    """The loaded model, and a description of its architecture."""
    _require_supported(choices.saved, _SUPPORTED, source)
    if any(name.startswith("model.decoder.") for name in state):  # only transformers' decoder depends on it
        norm_each_layer = choices.pick("auxiliary_loss", False)
    else:
        norm_each_layer = choices.known("auxiliary_loss")
    state = _split_fused(renamed(state, _NAMES))
    if not count_of(state, "backbone.layer1"):
        raise unsupported(source, "a DETR whose backbone is not a ResNet")
    dilation = bool(choices.pick("dilation", False))
    resnet, backbone_title = resnet_like(state, "backbone", source, dilation)
    config = _config(state, source, choices, bool(norm_each_layer))

    architecture = f"DETR {backbone_title}{' DC5' if dilation else ''}"
    if "mask_head.lay1.weight" in state:
        model: Detr = PanopticDetr(config, resnet, _panoptic(config, source, choices))
        architecture += " with a mask head"
    else:
        model = Detr(config, resnet)
    eps = choices.known("eps", "bn_eps")
    set_epsilon(model, 1e-5 if eps is None else eps)  # a constant in both implementations
    load_strictly(model, state, source, architecture)
    return model, architecture


def _config(state: State, source: str, choices: Choices, norm_each_layer: bool) -> DetrConfig:
    queries, width = shape_of(state, "query_position_embeddings.weight", source)
    heads = choices.pick("heads", 8, "encoder_attention_heads", "nheads")
    if width % heads:
        raise DetrtError(f"{heads} attention heads do not divide {source}'s width of {width}. Give --heads.")
    detections = choices.given("detections", queries)
    if detections > min(queries, MAX_TOP_K):
        raise DetrtError(
            f"{source} has {queries} queries, and TensorRT ranks at most {MAX_TOP_K}, so it cannot give "
            f"{detections} detections. Choose fewer with --detections."
        )
    mean, std = choices.normalisation()
    return DetrConfig(
        classes=shape_of(state, "class_labels_classifier.weight", source)[0] - 1,
        queries=queries,
        detections=detections,
        width=width,
        encoder=_stack(state, "encoder", heads, source),
        decoder=_stack(state, "decoder", choices.saved.get("decoder_attention_heads", heads), source),
        mean=mean,
        std=std,
        norm_each_layer=norm_each_layer,
        box_format=_box_format(choices),
    )


def _box_format(choices: Choices) -> str:
    if choices.is_training_known:
        return str(choices.known("box_format", BOX_FORMAT_KEY) or "cxcywh")
    return str(choices.pick("box_format", "cxcywh", BOX_FORMAT_KEY))  # a plain `box_format` is that of the labels


def _panoptic(config: DetrConfig, source: str, choices: Choices) -> Panoptic:
    queries = choices.given("segments", min(MASK_QUERIES, config.detections))
    if queries > config.detections:
        raise DetrtError(f"--segments is {queries}, but {source} gives {config.detections} detections. Choose fewer.")
    stuff = choices.given("stuff")
    if stuff is None:
        stuff = COCO_STUFF if config.classes == COCO_STUFF.stop else ()
        choices.assumed["stuff"] = f"{stuff[0]}-{stuff[-1]}" if stuff else "none"
    if max(stuff, default=0) >= config.classes:
        raise DetrtError(f"--stuff names class {max(stuff)}, but those of {source} end at {config.classes - 1}.")
    threshold = float(choices.given("segment_threshold", SEGMENT_THRESHOLD))
    return Panoptic(int(queries), threshold, tuple(sorted(set(map(int, stuff)))))


def _stack(state: State, name: str, heads: int, source: str) -> LayerStack:
    hidden = shape_of(state, f"{name}.0.fc1.weight", source)[0]
    return LayerStack(count_of(state, name), heads, hidden)
