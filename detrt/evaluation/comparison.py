"""Compares the detections of two models in the same frames, with no need of labels."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from detrt.core.classes import learnt_classes, name_key
from detrt.core.detections import Detections
from detrt.core.errors import DetrtError
from detrt.core.matching import DRIFT_AT_ONE_AP, ENGINE, compare, drift
from detrt.evaluation.results import AgreementResult

log = logging.getLogger(__name__)

TOLERANCE = ENGINE["int8"]

Pair = tuple[Detections, Detections]  # two models' detections in one frame


def agreement_of(pairs: Sequence[Pair]) -> AgreementResult:
    """The first of each pair is the reference."""
    agreement = compare(pairs, TOLERANCE)
    share = None
    moved = None
    text = str(agreement)
    if agreement.total:
        share = agreement.share
        moved = drift(pairs)
        text = f"{share:.1%} ({agreement}). Drift: {moved:.3f}; {DRIFT_AT_ONE_AP} costs about 1 AP."
    return AgreementResult(
        share=share,
        drift=moved,
        matched=agreement.matched,
        swapped=agreement.swapped,
        missed=agreement.missed,
        extra=agreement.extra,
        text=text,
    )


def paired_by_class_name(reference: Sequence[Detections], candidate: Sequence[Detections]) -> list[Pair]:
    """Numbers the classes of both models alike, by name, and leaves out those that only one of them knows."""
    reference_labels = reference[0].class_names
    candidate_labels = candidate[0].class_names
    if _keys(reference_labels) == _keys(candidate_labels):
        return list(zip(reference, candidate, strict=True))

    known_to_reference = {name_key(name): name for name in learnt_classes(reference_labels).values()}
    known_to_candidate = {name_key(name) for name in learnt_classes(candidate_labels).values()}
    shared = [known_to_reference[key] for key in sorted(known_to_reference.keys() & known_to_candidate)]
    if not shared:
        raise DetrtError("The two models have no class name in common. Export both with the same --labels.")
    log.info("Comparing the %d class(es) that both models know.", len(shared))
    return list(zip(_renumbered(reference, shared), _renumbered(candidate, shared), strict=True))


def _keys(labels: Sequence[str]) -> list[str]:
    return [name_key(label) for label in labels]


def _renumbered(frames: Sequence[Detections], labels: Sequence[str]) -> list[Detections]:
    """Only the detections of the classes in `labels`, numbered as they are there."""
    places = {key: place for place, key in enumerate(_keys(labels))}
    new_ids = np.array([places.get(key, -1) for key in _keys(frames[0].class_names)], np.int32)
    renumbered = (replace(found, class_id=new_ids[found.class_id], class_names=labels) for found in frames)
    return [found[found.class_id >= 0] for found in renumbered]
