"""Pages of text with ruled tables, for Table Transformer."""

import cv2
import numpy as np

_WORDS = ["the", "mean", "of", "each", "trial", "was", "higher", "than", "that", "for", "control", "in", "all", "years"]


def _write(page, text, place):
    cv2.putText(page, text, place, cv2.FONT_HERSHEY_COMPLEX, 0.42, (0, 0, 0), 1, cv2.LINE_AA)


def page(seed, size=(850, 1100)):
    """A BGR page, and the box of its table."""
    rng = np.random.default_rng(seed)
    width, height = size
    image = np.full((height, width, 3), 255, np.uint8)
    rows, columns = int(rng.integers(6, 13)), int(rng.integers(3, 7))
    left, right = int(rng.integers(80, 160)), width - int(rng.integers(80, 160))
    top = int(rng.integers(150, height - 150 - 24 * rows))
    bottom = top + 24 * rows
    for y in range(80, height - 60, 20):
        if not top - 40 < y < bottom + 50:
            _write(image, " ".join(rng.choice(_WORDS, 30))[: width // 10], (70, y))
    for row in range(rows):
        for column in range(columns):
            text = f"{rng.uniform(0, 99):.1f}" if row and column else rng.choice(_WORDS).title()
            _write(image, text, (left + 8 + column * (right - left) // columns, top + 17 + 24 * row))
    for y in (top, top + 24, bottom):
        cv2.line(image, (left, y), (right, y), (0, 0, 0), 1)
    return image, np.array([left, top, right, bottom], np.float32)
