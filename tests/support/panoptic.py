"""The trained DETR-R50 with a seeded mask head, and transformers' own segments from it."""

from types import SimpleNamespace

import cv2
import numpy as np
import torch
import transformers

from detrt.core.canvas import ResizeRule
from detrt.core.detections import size_of
from detrt.core.files import SAMPLE_PHOTO
from detrt.runtime.cpu.backend import resize
from detrt.video.sources import read_image
from tests.support import peers as common

RULE, CANVAS, QUERIES, THRESHOLD = ResizeRule("detr").with_short_side(192), (320, 192), 8, 0.5
STUFF = (1,)  # people, so that something merges


@torch.no_grad()
def seeded():
    """A head of plain noise would give every query the same mask. This one leans on each query's attention."""
    detector = transformers.DetrForObjectDetection.from_pretrained(common.DETR)
    torch.manual_seed(0)
    with torch.device("meta"):
        model = transformers.DetrForSegmentation(detector.config)
    model.detr = detector
    for part in model.mask_head, model.bbox_attention:
        for layer in part.to_empty(device="cpu").modules():
            getattr(layer, "reset_parameters", lambda: None)()
    attention, head = detector.model.decoder.layers[-1].encoder_attn, model.mask_head
    for name in "q_proj", "k_proj":
        getattr(model.bbox_attention, name).load_state_dict(getattr(attention, name).state_dict())
    for layer in head.conv1.conv, head.conv2.conv, *(stage.refine.conv for stage in head.fpn_stages), head.output_conv:
        layer.weight.add_(0.5 * layer.weight.std())
    head.conv1.conv.weight[:, :256] *= 0.01
    head.conv1.conv.weight[:, 256:] *= 3000
    head.output_conv.bias.fill_(-1)
    return model.eval()


def frames():
    """At the model's scale, so that both sides get the same pixels. All leave padding."""
    photo, coffee = read_image(SAMPLE_PHOTO), read_image(SAMPLE_PHOTO.parents[2] / "examples" / "coffee.jpg")
    two = np.hstack([photo[:, :384], photo[:, 383::-1]])
    return [resize(frame, RULE.scaled(size_of(frame)), True) for frame in (photo, coffee, two, coffee[:, 70:])]


def save_frames(folder):
    paths = [folder / f"{number}.png" for number in range(len(frames()))]
    for path, frame in zip(paths, frames(), strict=True):
        cv2.imwrite(str(path), frame)
    return paths


@torch.no_grad()
def transformers_segments(model, frame, canvas, stuff, threshold=THRESHOLD):
    """Its id map at the masks' resolution, and each segment's class."""
    processor, (width, height) = transformers.DetrImageProcessor(do_resize=False), size_of(frame)
    inputs = processor(
        common.rgb_tensor(frame), pad_size={"width": canvas[0], "height": canvas[1]}, return_tensors="pt"
    )
    outputs = model(**inputs)
    # It reuses ids after it has merged a segment, so the stuff goes last, a class at a time.
    classes = outputs.logits[0].argmax(1)
    order = (torch.isin(classes, torch.tensor(stuff)) * (classes + 1)).argsort(stable=True)
    masks = outputs.pred_masks[:, order, : -(-height // 4), : -(-width // 4)]
    (result,) = processor.post_process_panoptic_segmentation(
        SimpleNamespace(logits=outputs.logits[:, order], pred_masks=masks), threshold, label_ids_to_fuse=set(stuff)
    )
    return result["segmentation"].clamp(min=0).int().numpy(), {
        it["id"]: it["label_id"] for it in result["segments_info"]
    }


def differing_cells(theirs, found):
    """Each of their segments is taken for the one of ours, of its class, that it overlaps most."""
    (cells, classes), ours = theirs, found.segments
    renumbered = np.zeros_like(cells)
    for id_, class_id in classes.items():
        own = np.bincount(ours.cells[cells == id_]).argmax()
        renumbered[cells == id_] = own if own and class_id in found.class_id[ours.id == own] else -1
    return int((renumbered != ours.cells).sum())


def assert_same_segments(theirs, found):
    assert len(theirs[1]) == len(set(found.segments.id) - {0})
    assert differing_cells(theirs, found) <= 2
