"""detrt finetune"""

from detrt.api.arguments import FinetuneArguments
from detrt.cli.command import command


@command
def finetune(arguments: FinetuneArguments) -> None:
    """Adapt a detector to your classes, or to a smaller input."""
    from detrt.api.finetune import finetune
    from detrt.training.results import best_epoch

    history = finetune(**vars(arguments))
    first = history[0]
    best = best_epoch(history)
    change = f"AP {first['ap']:.1f} to {best['ap']:.1f}, AP50 {first['ap50']:.1f} to {best['ap50']:.1f}"
    print(f"Wrote {arguments.path}, from epoch {best['epoch']}. On the validation images: {change}.")
