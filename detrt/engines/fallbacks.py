"""The safer settings that a build tries in turn at each precision, before it goes on to the next."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from detrt.core.precisions import PRECISIONS, precisions_from


@dataclass(frozen=True)
class Safeguard:
    """A setting that avoids a known fault of TensorRT, at the same precision."""

    title: str
    cost: str


PREFER_CONSTRAINTS = "prefer_constraints"
NO_HORIZONTAL_FUSION = "no_horizontal_fusion"
NO_PLUGINS = "no_plugins"
FP32_TRANSFORMER = "fp32_transformer"

SAFEGUARDS = {  # the cheapest first
    PREFER_CONSTRAINTS: Safeguard("PREFER constraints", "TensorRT may run a layer in FP16 that was meant for FP32"),
    NO_HORIZONTAL_FUSION: Safeguard("no horizontal fusion", "matrix products of one input are launched one by one"),
    NO_PLUGINS: Safeguard("no plugins", "RoIAlign and NMS run as slower standard layers"),
    FP32_TRANSFORMER: Safeguard("an FP32 transformer", "only the backbone uses the tensor cores"),
}


@dataclass(frozen=True)
class BuildSettings:
    precision: str
    plugins: bool
    safeguards: tuple[str, ...] = ()
    failed_precision: str | None = None  # the one that was tried first, if this is another

    def __str__(self) -> str:
        instead = f" in place of {self.failed_precision.upper()}" if self.failed_precision else ""
        return ", ".join([self.precision.upper() + instead, *(SAFEGUARDS[name].title for name in self.safeguards)])

    @property
    def costs(self) -> list[str]:
        """What these settings give up, against those that were tried first."""
        tried = list(precisions_from(self.failed_precision or self.precision))
        given_up = tried[: tried.index(self.precision)]
        costs = [PRECISIONS[precision].lost_by_leaving for precision in given_up]
        return costs + [SAFEGUARDS[name].cost for name in self.safeguards]


def with_safeguards(settings: BuildSettings, relevant: Collection[str]) -> Iterator[BuildSettings]:
    """`settings`, and then with one more of the `relevant` safeguards each time."""
    yield settings
    for name in SAFEGUARDS:
        if name in relevant:
            plugins = settings.plugins and name != NO_PLUGINS
            settings = replace(settings, plugins=plugins, safeguards=(*settings.safeguards, name))
            yield settings
