"""detrt finetune"""

from detrt.api.arguments import FinetuneArguments
from detrt.cli.command import command


@command
def finetune(arguments: FinetuneArguments) -> None:
    """Adapt a detector to your classes, or to a smaller input."""
    from detrt.api.finetune import finetune

    first, *_, last = finetune(**vars(arguments))
    change = ", ".join(f"{name.upper()} {first[name]:.1f} to {last[name]:.1f}" for name in ("ap", "ap50"))
    print(f"Wrote {arguments.path}. On the validation images: {change}.")
