"""The parts of the toy family that need PyTorch."""

import torch
from torch import nn

from detrt.core.canvas import ResizeRule
from detrt.export.checkpoints import load_strictly, shape_of
from detrt.export.layers import Normalize, take_rows
from detrt.export.loaded import LoadedModel, Prediction
from detrt.families.loader import Loader
from detrt.training.learner import Learner, resized_layer

CELL = 32


class Toy(nn.Module):
    def __init__(self, classes, best_cells, mean, std):
        super().__init__()
        self.best_cells = best_cells
        self.normalize = Normalize(mean, std)
        self.backbone = nn.Conv2d(3, 8, CELL, CELL)
        self.cell_scores = nn.Linear(8, classes)

    def logits(self, pixels):
        return self.cell_scores(self.backbone(pixels).flatten(2).transpose(1, 2))  # [B, cells, classes]

    def predict(self, pixels):
        rows, columns = (torch.arange(0.0, side, CELL) for side in pixels.shape[2:])
        corners = torch.cartesian_prod(rows, columns).flip(1)
        boxes = torch.cat([corners, corners + CELL], 1).expand(len(pixels), -1, -1)
        scores, classes = self.logits(pixels).sigmoid().max(2)
        scores, best = scores.topk(self.best_cells)
        return take_rows(boxes, best), scores, classes.int().gather(1, best)

    def forward(self, image, size):
        count = (size[:, 0] > 0).int() * self.best_cells
        return *self.predict(self.normalize(image, size)), count


class LoadedToy(LoadedModel):
    family = "toy"

    def fixed_shape(self, canvas, ops):
        return self.model

    def predict(self, pixels, size):
        return Prediction(*(batch[0] for batch in self.model.predict(pixels)))

    def ladders(self, given):
        return {"cells": [{"best_cells": self.model.best_cells // 2}]}


class ToyLoader(Loader):
    def from_state(self, state):
        classes = shape_of(state, "cell_scores.weight", self.source)[0]
        loaded = LoadedToy()
        loaded.source = self.source
        loaded.labels = [f"class_{index}" for index in range(classes)]
        loaded.resize = self.choices.resize(ResizeRule("torchvision", 128, 192), certain=False)
        loaded.mean, loaded.std = self.choices.normalisation()
        loaded.model = Toy(classes, self.choices.pick("best_cells", 8), loaded.mean, loaded.std).eval()
        load_strictly(loaded.model, state, self.source, "a Toy")
        return loaded


class ToyLearner(Learner):
    def __init__(self, loaded, names, known):
        super().__init__(loaded, names, known)
        self.body = self.model.backbone
        self.head = self.model.cell_scores = resized_layer(self.model.cell_scores, len(names), known)

    def loss(self, batch):
        """A cell should have the class of each object whose centre it holds."""
        logits = self.model.logits(self.pixels(batch))
        wanted = torch.zeros_like(logits)
        columns = batch.image.shape[2] // CELL
        for frame, (xyxy, classes) in enumerate(batch.truth):
            column, row = ((xyxy[:, :2] + xyxy[:, 2:]) // (2 * CELL)).long().T
            wanted[frame, row * columns + column, classes] = 1
        return nn.functional.binary_cross_entropy_with_logits(logits, wanted)

    def predict(self, batch):
        return [Prediction(*frame) for frame in zip(*self.model.predict(self.pixels(batch)), strict=True)]
