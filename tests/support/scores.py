"""What pycocotools itself scores."""

from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def pycocotools_stats(content, results):
    truth = COCO()
    truth.dataset = {"info": {}} | content
    truth.createIndex()
    evaluation = COCOeval(truth, truth.loadRes(results), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return [None if value < 0 else 100 * value for value in evaluation.stats[:6]]
