"""What a checkpoint's tensors do not say, and where each such value comes from. No PyTorch here."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from detrt.core.canvas import ResizeRule
from detrt.core.errors import DetrtError
from detrt.core.options import Options, declared, flag, show
from detrt.export.colours import Colours, imagenet_colours
from detrt.export.saved import IMAGE_SIZE_KEY, LABELS_KEY, STRAY_SIZE_KEY, STRETCH_KEY

log = logging.getLogger(__name__)


class Choices:
    """Settles each value from a flag, else the saved configuration, else the standard, and keeps account."""

    def __init__(self, options: Options) -> None:
        self._group = type(options)
        self._given = options.given()
        self._unused = set(self._given)
        self.saved: dict[str, Any] = {}
        self.read: dict[str, str] = {}  # what was taken from `saved`
        self.assumed: dict[str, str] = {}
        self.is_published = False  # whether these are the makers' own weights, whose training is known
        self.other_models: list[str] = []  # in the same file, by their --weights-key
        self.entry = ""  # the start of every --weights-key, once one of a file's entries is chosen
        self._expected: set[str] = set()  # what the model or its processor implies, but training code may have changed

    @property
    def open_settings(self) -> frozenset[str]:
        """Those for which labelled images may show a better value."""
        return frozenset(self.assumed.keys() | self._expected)

    @property
    def is_training_known(self) -> bool:
        """Whether the weights are their makers' own, or come from `detrt finetune`."""
        return self.is_published or LABELS_KEY in self.saved

    def given(self, name: str, otherwise: Any = None) -> Any:
        """The flag's value. The flag then counts as used."""
        self._unused.discard(name)
        return self._given.get(name, otherwise)

    def stored(self, name: str, *saved_names: str) -> Any:
        """From the saved configuration, which may call it by `saved_names`. It is held to the flag's limits."""
        for key in saved_names or [name]:
            value = self.saved.get(key)
            if value is not None:
                value = self._checked(name, value, key)
                self.read[name] = show(value)
                return value
        return None

    def _checked(self, name: str, value: Any, saved_name: str) -> Any:
        """A saved value as its flag would take it, so text is parsed."""
        if name not in declared(self._group):
            return value
        if isinstance(value, int | float) and declared(self._group)[name].option.parse:  # a list of one number
            value = str(value)
        try:
            return getattr(self._group(**{name: value}), name)
        except DetrtError as error:
            cure = f"The saved {saved_name} cannot be used, so give {flag(name)}."
            raise DetrtError(f"{cure} As it is, {error}") from error

    def known(self, name: str, *saved_names: str) -> Any:
        """From the flag, else from the saved configuration, else None."""
        return self.given(name) if name in self._given else self.stored(name, *saved_names)

    def pick(self, name: str, standard: Any, *saved_names: str) -> Any:
        """The known value; or else `standard`, which is noted as an assumption."""
        value = self.known(name, *saved_names)
        if value is not None:
            return value
        self.assumed[name] = show(standard)
        return standard

    def learn(self, configuration: Mapping[str, Any]) -> None:
        """Adds to the saved configuration."""
        self.saved.update({name: value for name, value in configuration.items() if value is not None})

    def normalisation(self, channels: int = 3) -> tuple[tuple[float, ...], tuple[float, ...]]:
        """The mean and the standard deviation of each channel."""
        if self._given.get("normalise") == "none":
            return (0.0,) * channels, (1.0,) * channels
        standard = imagenet_colours(channels)
        mean = self.pick("mean", standard.mean, "image_mean")
        std = self.pick("std", standard.std, "image_std")
        colours = Colours(tuple(map(float, mean)), tuple(map(float, std))).for_channels(channels)
        return colours.mean, colours.std

    @property
    def has_image_processor(self) -> bool:
        """Whether the saved configuration says all that is done to a pixel's value."""
        return "do_normalize" in self.saved and self.saved.get("do_rescale") is not False

    def colours(self, own: Colours, *, stated: bool) -> Colours:
        """The model's `own` normalisation after the data loader's steps. `stated`: the model says what it takes."""
        if LABELS_KEY in self.saved:  # its weights and its normalisation include those steps
            return own
        standard: dict[str, Any] = {"normalise": "once", "pixel_range": own.pixel_range, "channel_order": "rgb"}
        if own.is_grey:
            del standard["channel_order"]
        unknown = [name for name in standard if name not in self._given and not self.is_published]
        if self._given.keys() & {"mean", "std"}:  # they say all that is done to a pixel's value
            unknown = [name for name in unknown if name == "channel_order"]
        self._expected.update(unknown)
        if not stated:
            self.assumed.update({name: show(standard[name]) for name in unknown})
        return own.after_loader(**{name: self.given(name, value) for name, value in standard.items()})

    def resize(self, rule: ResizeRule, *, certain: bool, scales_stretch: int = 0) -> ResizeRule:
        """`rule` as the flags change it. If it is only the standard, saved sizes come first.

        With `scales_stretch`, a short side scales the size that frames are stretched to, in steps of so many pixels.
        """
        short_side = self.given("short_side")
        long_side = self.given("long_side")
        stretch = self.known("stretch", STRETCH_KEY)
        if stretch is None:
            stretch = rule.stretch
        if stretch:
            width, height = map(int, stretch)
            if scales_stretch and short_side and "stretch" not in self._given:
                steps = short_side / min(width, height) / scales_stretch
                width, height = (max(round(side * steps), 1) * scales_stretch for side in (width, height))
                short_side = None
                if long_side and abs(long_side - max(width, height)) <= scales_stretch:  # it is in proportion
                    long_side = None
            sides = min(width, height), max(width, height)
            if short_side not in (None, sides[0]) or long_side not in (None, sides[1]):
                stretches = f"This model stretches every frame to {width}x{height}"
                if scales_stretch:
                    raise DetrtError(f"{stretches}. For another size, give only --short-side, or only --stretch.")
                raise DetrtError(
                    f"{stretches}, so it takes no --short-side or --long-side. "
                    "Give another size with --stretch, or add --stretch none."
                )
            return ResizeRule(rule.style, *sides, (width, height))
        if stretch is None and long_side is None and not self.is_training_known:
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
        if short_side:
            rule = replace(rule, short_side=short_side)
        elif image_size := self.saved.get(IMAGE_SIZE_KEY) or self.saved.get(STRAY_SIZE_KEY):
            rule = rule.with_short_side(int(np.min(image_size)))
        if long_side:
            rule = replace(rule, long_side=long_side)
        return rule, {name for name, side in (("short_side", short_side), ("long_side", long_side)) if not side}

    def report(self) -> None:
        def lines(values: Mapping[str, str]) -> str:
            return "".join(
                f"\n  {flag(name)}: {value}" if name in declared(self._group) else f"\n  {name}: {value} (no flag)"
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


def warn_of_assumptions(source: str, assumed: Mapping[str, str], own_phrases: Mapping[str, str]) -> None:
    """Names those that training code most often changes. `own_phrases` word those of the model's family."""
    phrases = {
        "normalise": "frames normalised {}",
        "channel_order": "{} order",
        "short_side": "a short side of {}",
        "stretch": "frames stretched to {}",
        **own_phrases,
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
