"""What DETR loses to the levers that `detrt tune` does not offer.

python -m benchmarks.dropped_levers TRAIN instances.json

Each is fitted on the images in TRAIN and judged on those of the COCO file. The backbone runs once per image.
"""

import argparse
import copy
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from detrt.core.canvas import Size
from detrt.core.detections import Detections, size_of
from detrt.datasets.coco import Dataset
from detrt.evaluation.precision import Scored, difference
from detrt.families.detr.network import Detr
from detrt.families.loading import load_detector
from detrt.video.sources import list_images, read_image
from tests.support.peers import detr_detections

CANVAS = (1088, 800)
STRIDE = 32


class BackboneOutput(NamedTuple):
    """What the transformer needs of one image."""

    features: torch.Tensor
    scaled_size: torch.Tensor  # [1, 2]
    frame_size: Size


def detect(model: Detr, images: list[BackboneOutput]) -> list[Detections]:
    found = []
    for image in images:
        encoded = model.relate(image.features, image.scaled_size, STRIDE)
        logits, boxes = model.read_out(model.decode(*encoded))
        found.append(detr_detections(logits[0], boxes[0], image.frame_size))
    return found


def operations(run: Callable, *arguments: object) -> int:
    with FlopCounterMode(display=False) as counter:
        run(*arguments)
    return counter.get_total_flops()


def observe(model: Detr, images: list[BackboneOutput]) -> tuple[torch.Tensor, dict[nn.Linear, torch.Tensor]]:
    """How much each query is used, and the second moment of the input of each encoder feed-forward layer."""
    moments = {linear: 0 for layer in model.encoder for linear in (layer.fc1, layer.fc2)}

    def gather(linear: nn.Linear, inputs: tuple[torch.Tensor], _: torch.Tensor) -> None:
        tokens = inputs[0][0]
        moments[linear] += tokens.T @ tokens

    hooks = [linear.register_forward_hook(gather) for linear in moments]
    query_use = torch.tensor(sum(found.confidence**2 for found in detect(model, images)))
    for hook in hooks:
        hook.remove()
    return query_use, moments


def factorised(linear: nn.Linear, moment: torch.Tensor, rank: int) -> nn.Sequential:
    """The layer as two, through the `rank` strongest directions of its output."""
    _, directions = torch.linalg.eigh(linear.weight @ moment @ linear.weight.T)
    basis = directions[:, -rank:]
    down = nn.Linear(linear.in_features, rank, bias=False)
    down.weight.data = basis.T @ linear.weight
    up = nn.Linear(rank, linear.out_features)
    up.weight.data = basis
    up.bias.data = linear.bias
    return nn.Sequential(down, up)


def variants(model: Detr, training_images: list[BackboneOutput]) -> Iterator[tuple[str, Detr]]:
    query_use, moments = observe(model, training_images)
    for count in 90, 75:
        fewer = copy.deepcopy(model)
        most_used = query_use.topk(count).indices
        fewer.query_position_embeddings.weight.data = model.query_position_embeddings.weight[most_used]
        yield f"the {count} most used queries", fewer
    for rank in 192, 128:
        thin = copy.deepcopy(model)
        for original, layer in zip(model.encoder, thin.encoder, strict=True):
            layer.fc1 = factorised(original.fc1, moments[original.fc1], rank)
            layer.fc2 = factorised(original.fc2, moments[original.fc2], rank)
        yield f"the encoder's feed-forward layers at rank {rank}", thin
    shallow = copy.deepcopy(model)
    del shallow.encoder[0]
    yield "without the encoder's first layer", shallow


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in "frames", "data":
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    family = load_detector("detr-resnet-50")
    model = family.model
    dataset = Dataset.load(args.data)
    categories = dataset.category_ids(family.labels)

    def run_backbone(path: Path) -> BackboneOutput:
        frame = read_image(path)
        size = family.resize.fitted(size_of(frame), CANVAS)
        last_stage = model.stages(family.pixels(frame, size, CANVAS))[-1]
        return BackboneOutput(model.input_projection(last_stage), torch.tensor([size]), size_of(frame))

    training_images = [run_backbone(path) for path in list_images([args.frames])]
    judged_paths = list(dataset.images.values())
    judged = [run_backbone(path) for path in judged_paths]
    reference = Scored(dataset, categories, detect(model, judged))
    transformer_cost = operations(detect, model, judged[:1])
    whole_cost = transformer_cost + operations(run_backbone, judged_paths[0])
    print(f"the original: {reference.figures['ap']:.2f} AP", flush=True)
    for name, variant in variants(model, training_images):
        saved = (transformer_cost - operations(detect, variant, judged[:1])) / whole_cost
        change = difference(Scored(dataset, categories, detect(variant, judged)), reference)
        print(f"{name}: {saved:.1%} less arithmetic, {change}", flush=True)


if __name__ == "__main__":
    main()
