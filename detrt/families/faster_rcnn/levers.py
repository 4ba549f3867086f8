"""The settings of a Faster R-CNN's RPN that `tune` tries."""

from detrt.tuning.levers import Ladders, Levers

_CANDIDATES_FOR_PROPOSALS = {300: 500, 100: 300, 50: 150}


def rpn_ladders(candidates: int, proposals: int, levels: int, given: Levers) -> Ladders:
    """For an RPN that has so many of each now, with the `given` levers."""
    fewer_proposals: list[Levers] = [
        {"candidates": min(before_nms, candidates), "proposals": after_nms}
        for after_nms, before_nms in _CANDIDATES_FOR_PROPOSALS.items()
        if after_nms < proposals
    ]
    ladders = {"proposals": fewer_proposals}
    if levels > 1:
        ladders["RPN levels"] = [{"rpn_skip": given.get("rpn_skip", 0) + 1}]
    return ladders
