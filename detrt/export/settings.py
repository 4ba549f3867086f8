"""What a checkpoint's tensors do not say, and where each such value comes from. No PyTorch here."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from numbers import Real
from typing import Any, Literal

import numpy as np

from detrt.canvas import MAX_CANVAS_SIDE, STRIDE, ResizeRule, Size
from detrt.errors import DetrtError
from detrt.export.colours import IMAGENET_MEAN, IMAGENET_STD, Colours
from detrt.export.saved import BOX_FORMAT_KEY, IMAGE_SIZE_KEY, LABELS_KEY, STRETCH_KEY
from detrt.operators import MAX_LEVELS, MAX_TOP_K

log = logging.getLogger(__name__)

_OPTIONS = {
    "normalise": ("once", "twice", "none"),
    "pixel_range": (1, 255),
    "channel_order": ("rgb", "bgr"),
    "box_format": ("cxcywh", "xywh", "xyxy"),
    "stride": (16, 32),
    "roi_pooling": ("align", "max"),
}
_RANGES = {
    "short_side": (STRIDE, MAX_CANVAS_SIDE),
    "long_side": (STRIDE, MAX_CANVAS_SIDE),
    "mean": (0, 1),
    "std": (1e-4, 10),
    "eps": (0, 1),
    "anchor_sizes": (1, MAX_CANVAS_SIDE),
    "aspect_ratios": (0.01, 100),
    "heads": (1, 256),
    "candidates": (1, MAX_TOP_K),
    "proposals": (1, MAX_TOP_K),
    "detections": (1, MAX_TOP_K),
    "score_threshold": (0, 1),
    "nms_iou": (0, 1),
    "rpn_skip": (0, MAX_LEVELS),
    "decoder_layers": (1, 100),
    "segments": (1, 255),
    "segment_threshold": (0.5, 1),
}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def show(value: Any) -> str:
    """A value as it would be typed after its flag."""
    if not isinstance(value, list | tuple):
        return str(value)
    return ("/" if value and isinstance(value[0], list | tuple) else ",").join(map(show, value))


def as_typed(settings: Mapping[str, Any]) -> str:
    """Flags and their values, as on a command line."""
    words = []
    for name, value in settings.items():
        if value is True:
            words.append(flag(name))
        elif name == "stretch":
            words.append(f"{flag(name)} {value[0]}x{value[1]}")
        else:
            words.append(f"{flag(name)} {show(value)}")
    return " ".join(words)


def _within(value: Any, low: float, high: float) -> bool:
    if isinstance(value, list | tuple | np.ndarray):
        return len(value) > 0 and all(_within(item, low, high) for item in value)
    return isinstance(value, Real) and low <= float(value) <= high


@dataclass(frozen=True)
class Settings:
    """The user's word on each. None leaves it to the model, its saved configuration or the standard."""

    weights_key: str | None = None
    short_side: int | None = None
    long_side: int | None = None
    stretch: Size | Literal[False] | None = None
    normalise: str | None = None
    pixel_range: int | None = None
    channel_order: str | None = None
    box_format: str | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    eps: float | None = None
    anchor_sizes: Sequence[Any] | None = None
    aspect_ratios: Sequence[Any] | None = None
    stride: int | None = None
    roi_pooling: str | None = None
    dilation: bool | None = None
    heads: int | None = None
    auxiliary_loss: bool | None = None
    candidates: int | None = None
    proposals: int | None = None
    detections: int | None = None
    score_threshold: float | None = None
    nms_iou: float | None = None
    rpn_skip: int | None = None
    decoder_layers: int | None = None
    segments: int | None = None
    segment_threshold: float | None = None
    stuff: Sequence[int] | None = None

    def __post_init__(self) -> None:
        for name, (low, high) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not _within(value, low, high):
                why = ", which is TensorRT's limit" if high == MAX_TOP_K else ""
                raise DetrtError(f"{flag(name)} is {show(value)}. Keep it between {low} and {high}{why}.")
        for name, options in _OPTIONS.items():
            if getattr(self, name) not in (None, *options):
                listed = f"{', '.join(map(str, options[:-1]))} or {options[-1]}"
                raise DetrtError(f"{flag(name)} is {getattr(self, name)}. Choose {listed}.")
        if self.stretch and not (np.shape(self.stretch) == (2,) and _within(self.stretch, STRIDE, MAX_CANVAS_SIDE)):
            raise DetrtError(
                f"--stretch is {show(self.stretch)}. Give a width and a height between {STRIDE} and {MAX_CANVAS_SIDE}."
            )
        if self.normalise == "none" and (self.mean is not None or self.std is not None):
            raise DetrtError("--normalise none uses no --mean or --std. Leave those out, or it.")
        for name in "mean", "std":
            if (value := getattr(self, name)) is not None and np.shape(value) != (3,):
                raise DetrtError(f"{flag(name)} is {show(value)}. Give three numbers: red, green, blue.")


class Choices:
    """Settles each value from a flag, else the saved configuration, else the standard, and keeps account."""

    def __init__(self, settings: Settings) -> None:
        self._given = {name: value for name, value in asdict(settings).items() if value is not None}
        self._unused = set(self._given)
        self.saved: dict[str, Any] = {}
        self.read: dict[str, str] = {}  # what was taken from `saved`
        self.assumed: dict[str, str] = {}
        self.is_published = False  # whether these are the makers' own weights, whose training is known
        self.other_models: list[str] = []  # in the same file, by their --weights-key
        self._expected: set[str] = set()  # what the model or its processor implies, but training code may have changed

    @property
    def open_settings(self) -> frozenset[str]:
        """Those for which labelled images may show a better value."""
        return frozenset(self.assumed.keys() | self._expected)

    @property
    def _is_training_known(self) -> bool:
        return self.is_published or LABELS_KEY in self.saved

    def given(self, name: str, otherwise: Any = None) -> Any:
        self._unused.discard(name)
        return self._given.get(name, otherwise)

    def stored(self, name: str, *saved_names: str) -> Any:
        """From the saved configuration, which may call it by `saved_names`. It is held to the flag's limits."""
        for key in saved_names or [name]:
            if (value := self.saved.get(key)) is not None:
                try:
                    Settings(**{name: value} if hasattr(Settings, name) else {})
                except DetrtError as error:
                    raise DetrtError(
                        f"The saved {key} cannot be used, so give {flag(name)}. As it is, {error}"
                    ) from error
                self.read[name] = show(value)
                return value
        return None

    def known(self, name: str, *saved_names: str) -> Any:
        return self.given(name) if name in self._given else self.stored(name, *saved_names)

    def pick(self, name: str, standard: Any, *saved_names: str) -> Any:
        if (value := self.known(name, *saved_names)) is not None:
            return value
        self.assumed[name] = show(standard)
        return standard

    def learn(self, configuration: Mapping[str, Any]) -> None:
        self.saved.update({name: value for name, value in configuration.items() if value is not None})

    def normalisation(self) -> tuple[tuple[float, ...], tuple[float, ...]]:
        if self._given.get("normalise") == "none":
            return (0.0, 0.0, 0.0), (1.0, 1.0, 1.0)
        mean, std = self.pick("mean", IMAGENET_MEAN, "image_mean"), self.pick("std", IMAGENET_STD, "image_std")
        return tuple(map(float, mean)), tuple(map(float, std))

    def colours(self, own: Colours, *, stated: bool) -> Colours:
        """The model's `own` normalisation after the data loader's steps. `stated`: the model says what it takes."""
        if LABELS_KEY in self.saved:  # its weights and its normalisation include those steps
            return own
        standard: dict[str, Any] = {"normalise": "once", "pixel_range": own.pixel_range, "channel_order": "rgb"}
        unknown = [name for name in standard if name not in self._given and not self.is_published]
        if self._given.keys() & {"mean", "std"}:  # they say all that is done to a pixel's value
            unknown = [name for name in unknown if name == "channel_order"]
        self._expected.update(unknown)
        if not stated:
            self.assumed.update({name: show(standard[name]) for name in unknown})
        return own.after_loader(**{name: self.given(name, value) for name, value in standard.items()})

    def box_format(self) -> str:
        if self._is_training_known:
            return str(self.known("box_format", BOX_FORMAT_KEY) or "cxcywh")
        return str(self.pick("box_format", "cxcywh"))

    def resize(self, rule: ResizeRule, *, certain: bool) -> ResizeRule:
        """`rule` as the flags change it. If it is only the standard, saved sizes come first."""
        short_side, long_side = self.given("short_side"), self.given("long_side")
        stretch = self.known("stretch", STRETCH_KEY)
        if stretch is None:
            stretch = rule.stretch
        if stretch:
            width, height = map(int, stretch)
            sides = min(width, height), max(width, height)
            if short_side not in (None, sides[0]) or long_side not in (None, sides[1]):
                raise DetrtError(
                    f"This model stretches every frame to {width}x{height}, so it takes no --short-side or "
                    "--long-side. Give another size with --stretch, or add --stretch none."
                )
            return ResizeRule(rule.style, *sides, (width, height))
        if stretch is None and long_side is None and not self._is_training_known:
            self._expected.add("stretch")

        unknown: set[str] = set()
        if not certain and not (short_side and long_side):
            rule, unknown = self._with_saved_sizes(rule)
        rule = rule.with_short_side(short_side or rule.short_side)
        rule = replace(rule, long_side=long_side or rule.long_side, stretch=None)
        self.assumed.update({name: show(getattr(rule, name)) for name in sorted(unknown - self._given.keys())})
        return rule

    def _with_saved_sizes(self, rule: ResizeRule) -> tuple[ResizeRule, set[str]]:
        """Also names the sides that the saved configuration does not settle."""
        short_side = self.stored("short_side", "min_size")
        long_side = self.stored("long_side", "max_size")
        if short_side:  # training may draw from several, and torchvision tests with the last
            rule = replace(rule, short_side=int(np.ravel(short_side)[-1]))
        elif image_size := self.saved.get(IMAGE_SIZE_KEY):
            rule = rule.with_short_side(int(np.min(image_size)))
        if long_side:
            rule = replace(rule, long_side=int(np.ravel(long_side)[-1]))
        return rule, {name for name, side in (("short_side", short_side), ("long_side", long_side)) if not side}

    def report(self) -> None:
        def lines(values: Mapping[str, str]) -> str:
            return "".join(
                f"\n  {flag(name)}: {value}" if hasattr(Settings, name) else f"\n  {name}: {value} (no flag)"
                for name, value in values.items()
            )

        if self.read:
            log.debug("From the saved configuration:%s", lines(self.read))
        if self.assumed:
            log.debug("Assumed, since the weights do not hold them:%s", lines(self.assumed))

    def require_all_used(self) -> None:
        if self._unused:
            raise DetrtError(
                f"{', '.join(map(flag, sorted(self._unused)))} cannot be set on this model: "
                "its architecture has no such setting, or the model itself settles it. Leave it out."
            )


def warn_of_assumptions(source: str, assumed: Mapping[str, str]) -> None:
    """Names those that training code most often changes."""
    phrases = {
        "normalise": "frames normalised {}",
        "channel_order": "{} order",
        "short_side": "a short side of {}",
        "box_format": "boxes as {}",
    }
    named = [phrase.format(assumed[name]) for name, phrase in phrases.items() if name in assumed]
    if others := len(assumed) - len(named):
        named.append(f"{others} {'more ' if named else ''}setting(s) that detrt -v lists")
    log.warning(
        "%s does not say all of how it was trained. Assumed: %s.\n"
        "A wrong guess gives wrong detections. Add --data instances.json to confirm these, or to find the right ones.",
        source,
        ", ".join(named),
    )
