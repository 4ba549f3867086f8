"""DETR on a ResNet, with or without its mask head."""

from detrt.families.detr.options import DetrOptions
from detrt.families.family import Family, Lazy

_PUBLISHED = (
    "detr-resnet-50",
    "detr-resnet-101",
    "detr-resnet-50-dc5",
    "detr-resnet-101-dc5",
    "detr-resnet-50-panoptic",
)

FAMILY = Family(
    name="detr",
    title="DETR",
    landmarks=r"(class_labels_classifier|bbox_predictor|class_embed|bbox_embed)\.",
    relatives={
        r"bbox_head\.(transformer|fc_cls)": "an MMDetection model",
        r"enc_score_head\.": "RT-DETR or D-FINE, in another form than transformers'",
        r"sampling_offsets\.": "Deformable DETR or a descendant such as DINO, in another form than transformers'",
        r"ref_point_head\.|qcontent_proj\.": "Conditional DETR or DAB-DETR, in another form than transformers'",
        r"detection_tokens": "YOLOS",
        r"encoder\.(layer)?norm\.": "a pre-norm DETR, such as Table Transformer, in another form than transformers'",
        r"row_embed(dings)?\.": "DETR with learned position embeddings",
    },
    model_types=("detr", ""),  # a hand-written config.json may name none
    hub_aliases={name: f"facebook/{name}" for name in _PUBLISHED},
    options=DetrOptions,
    levers=("decoder_layers",),
    loader=Lazy(f"{__name__}.loader", "DetrLoader"),
    learner=Lazy(f"{__name__}.learner", "DetrLearner"),
    views=Lazy(f"{__name__}.views", "DetrViews"),
)
