"""What DETR loses to the levers that `detrt tune` does not offer.

python -m benchmarks.dropped_levers TRAIN instances.json

Each is fitted on the images in TRAIN and judged on those of the COCO file. The backbone runs once per image.
"""

import argparse
import copy
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from detrt.api.export import load_family
from detrt.core.detections import Detections, size_of
from detrt.datasets.coco import Dataset
from detrt.evaluation.precision import Scored, difference
from detrt.export.detr import Detr
from detrt.video.sources import list_images, read_image
from tests.support import peers as common

CANVAS, STRIDE = (1088, 800), 32


def variants(model: Detr, fit: Callable[[], list[Detections]]) -> Iterator[tuple[str, Detr]]:
    """`fit` runs `model` on the training images."""
    moments = {linear: 0 for layer in model.encoder for linear in (layer.fc1, layer.fc2)}

    def gather(linear: nn.Linear, inputs: tuple[torch.Tensor], _: torch.Tensor) -> None:
        moments[linear] += inputs[0][0].T @ inputs[0][0]

    hooks = [linear.register_forward_hook(gather) for linear in moments]
    use = torch.tensor(sum(found.confidence**2 for found in fit()))
    for hook in hooks:
        hook.remove()
    for count in 90, 75:
        fewer = copy.deepcopy(model)
        fewer.query_position_embeddings.weight.data = model.query_position_embeddings.weight[use.topk(count).indices]
        yield f"the {count} most used queries", fewer
    bases = {each: torch.linalg.eigh(each.weight @ moment @ each.weight.T)[1] for each, moment in moments.items()}
    for rank in 192, 128:
        thin = copy.deepcopy(model)
        for original, layer in zip(model.encoder, thin.encoder, strict=True):
            for name in "fc1", "fc2":
                basis = bases[linear := getattr(original, name)][:, -rank:]
                down, up = nn.Linear(linear.in_features, rank, bias=False), nn.Linear(rank, linear.out_features)
                down.weight.data, up.weight.data, up.bias.data = basis.T @ linear.weight, basis, linear.bias
                setattr(layer, name, nn.Sequential(down, up))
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
    family, dataset = load_family("detr-resnet-50"), Dataset.load(args.data)
    model, categories = family.model, dataset.category_ids(family.labels)

    def features(path: Path) -> tuple:
        size = family.resize.fitted(size_of(frame := read_image(path)), CANVAS)
        projected = model.input_projection(model.stages(family.pixels(frame, size, CANVAS))[-1])
        return projected, torch.tensor([size]), size_of(frame)

    def detect(variant: Detr, images: list[tuple]) -> list[Detections]:
        outputs = (variant.read_out(variant.decode(*variant.relate(x, size, STRIDE))) for x, size, _ in images)
        return [common.detr_detections(a[0], b[0], image[2]) for (a, b), image in zip(outputs, images, strict=True)]

    def operations(run: Callable, *arguments: object) -> int:
        with FlopCounterMode(display=False) as counter:
            run(*arguments)
        return counter.get_total_flops()

    train, judged = ([*map(features, paths)] for paths in (list_images([args.frames]), dataset.images.values()))
    reference, heads = Scored(dataset, categories, detect(model, judged)), operations(detect, model, judged[:1])
    whole = heads + operations(features, next(iter(dataset.images.values())))
    print(f"the original: {reference.figures['ap']:.2f} AP", flush=True)
    for name, variant in variants(model, lambda: detect(model, train)):
        saved = (heads - operations(detect, variant, judged[:1])) / whole
        change = difference(Scored(dataset, categories, detect(variant, judged)), reference)
        print(f"{name}: {saved:.1%} less arithmetic, {change}", flush=True)


if __name__ == "__main__":
    main()
