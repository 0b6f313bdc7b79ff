"""`torchcaps train`."""

from pathlib import Path

from torchcaps.cli import flags
from torchcaps.cli.terminal import is_later_process, show, stopping_politely


def train(
    *,
    out: Path,
    model: str | None = None,
    data: str = "mnist-sample",
    seed: int = 0,
    init: Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    tensorboard: bool = False,
    recipe_flags: flags.RecipeFlags = flags.RECIPE,
    data_flags: flags.DataFlags = flags.DATA,
    machine_flags: flags.MachineFlags = flags.MACHINE,
) -> None:
    """Train a network and write a run folder.

    Args:
        out: The run folder.
        model: A network's name, of those that `torchcaps info` lists. By default capsnet, or
            capsule-head with --backbone, --dims 1 or --dims 3.
        data: A file or folder; mnist-sample, mnist, fashion-mnist or cifar10; or multimnist or
            generated-affnist, each with an optional :SOURCE of its digits.
        seed: Decides the first weights, the validation split and every later draw.
        init: A run to take the weights and the preprocessing from; the data may have other classes.
        resume: Continue the run in --out. Repeat the rest of the command as it was.
        overwrite: Replace the run in --out, once the new one has weights.
        tensorboard: Log each epoch for TensorBoard, in the run's folder tensorboard.
    """
    data_options = flags.data_keywords(data_flags)
    with stopping_politely(f"The same command with --resume continues {out}."):
        from torchcaps import training
        from torchcaps.training.validation import headline

        run = training.train(
            model,
            data,
            out=out,
            seed=seed,
            init=init,
            resume=resume,
            overwrite=overwrite,
            callbacks=[training.TensorBoard()] if tensorboard else [],
            **data_options,
            **recipe_flags.keywords(model),
            **machine_flags.keywords(),
        )
    if not is_later_process():
        kept = run.training["kept_epoch"]
        figure = "".join(f": {headline(line)}" for line in run.metrics if line["epoch"] == kept)
        show(f"{run.path} holds the {run.model} of epoch {kept}{figure}")
