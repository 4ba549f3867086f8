"""The descendants of DETR on the Hugging Face Hub. transformers' own model is traced, so none is written out here."""

from detrt.families.family import Family, Lazy
from detrt.families.hub.architectures import ARCHITECTURES

_D_FINE_SIZES = ("nano", "small", "medium", "large", "xlarge")

FAMILY = Family(
    name="hub",
    title="newer DETR",
    maker="transformers",
    landmarks=(
        r"model\.(decoder\.layers\.0\.\w+\.sampling_offsets|decoder\.ref_point_head|encoder\.layernorm)\."
        r"|backbone\.0\.encoder\.encoder\.embeddings\."  # transformers saves RF-DETR under its makers' names
    ),
    relatives={r"segmentation_(head|bias)|mask_head\.": "a newer DETR with a mask head"},
    model_types=tuple(ARCHITECTURES),
    hub_aliases={
        **{f"dfine-{size}": f"ustc-community/dfine-{size}-coco" for size in _D_FINE_SIZES},
        **{f"rtdetr-r{depth}": f"PekingU/rtdetr_r{depth}vd" for depth in (18, 50)},
        **{f"rtdetr-v2-r{depth}": f"PekingU/rtdetr_v2_r{depth}vd" for depth in (18, 34, 50, 101)},
        **{f"rf-detr-{size}": f"Roboflow/rf-detr-{size}" for size in ("nano", "small", "medium")},
        "table-transformer": "microsoft/table-transformer-detection",
    },
    has_standard_size=False,
    levers=("decoder_layers",),
    loader=Lazy(f"{__name__}.loader", "HubLoader"),
    learner=Lazy(f"{__name__}.learner", "HubLearner"),
)
