"""detrt finetune"""

from detrt.api.arguments import FinetuneArguments
from detrt.cli.command import command


@command
def finetune(arguments: FinetuneArguments) -> None:
    """Adapt a detector to your classes, or to a smaller input."""
    from detrt.api.finetune import finetune

    first, *_, last = finetune(**vars(arguments))
    change = f"AP {first['ap']:.1f} to {last['ap']:.1f}, AP50 {first['ap50']:.1f} to {last['ap50']:.1f}"
    print(f"Wrote {arguments.path}. On the validation images: {change}.")
