"""`torchcaps train`."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Group, Parameter

from torchcaps.cli import values
from torchcaps.cli.terminal import is_later_process, show, tell

_RECIPE = Parameter(group=Group("Recipe", sort_key=1))
_DATA = Parameter(group=Group("Data", sort_key=2))
_MACHINE = Parameter(group=Group("Machine", sort_key=3))
_PAIRS = Parameter(show_default=False, json_list=False)


def train(
    *,
    out: Path,
    model: str | None = None,
    data: str = "mnist-sample",
    backbone: str | None = None,
    unfreeze: int | None = None,
    seed: int = 0,
    init: Path | None = None,
    resume: bool = False,
    overwrite: bool = False,
    tensorboard: bool = False,
    recipe: Annotated[str, _RECIPE] = "default",
    epochs: Annotated[int | None, _RECIPE] = None,
    minutes: Annotated[float | None, _RECIPE] = None,
    batch_size: Annotated[int | None, _RECIPE] = None,
    learning_rate: Annotated[float | None, _RECIPE, Parameter(alias="--lr")] = None,
    patience: Annotated[int | None, _RECIPE] = None,
    settings: Annotated[tuple[str, ...], _RECIPE, _PAIRS, Parameter(name="--set")] = (),
    option: Annotated[tuple[str, ...], _RECIPE, _PAIRS] = (),
    dims: Annotated[Literal[1, 2, 3] | None, _DATA] = None,
    image_size: Annotated[str | None, _DATA] = None,
    fit: Annotated[Literal["stretch", "crop", "pad", "content"] | None, _DATA] = None,
    pixel_range: Annotated[tuple[float, float] | None, _DATA] = None,
    channels_last: Annotated[bool | None, _DATA, Parameter(negative="--channels-first")] = None,
    label_column: Annotated[str | None, _DATA] = None,
    split_column: Annotated[str | None, _DATA] = None,
    group_column: Annotated[str | None, _DATA] = None,
    group_folders: Annotated[bool, _DATA] = False,
    skip_damaged: Annotated[bool, _DATA] = False,
    multi_label: Annotated[bool | None, _DATA, Parameter(negative="--single-label")] = None,
    device: Annotated[str, _MACHINE] = "auto",
    precision: Annotated[str, _MACHINE] = "auto",
    backend: Annotated[Literal["auto", "reference", "cpu", "triton"], _MACHINE] = "auto",
    checkpoint_seconds: Annotated[float, _MACHINE] = 60,
) -> None:
    """Train a network and write a run folder.

    Args:
        out: The run folder.
        model: A network's name, of those that `torchcaps info` lists. By default capsnet, or
            capsule-head with --backbone, --dims 1 or --dims 3.
        data: A file or folder; mnist-sample, mnist, fashion-mnist or cifar10; or multimnist or
            generated-affnist, each with an optional :SOURCE of its digits.
        backbone: A pretrained image encoder, such as facebook/dinov2-small, or its folder.
        unfreeze: Also train this many of the backbone's last blocks, at a lower rate.
        seed: Decides the first weights, the validation split and every later draw.
        init: A run to take the weights from; the data may have other classes.
        resume: Continue the run in --out. Repeat the rest of the command as it was.
        overwrite: Replace the run in --out, once the new one has weights.
        tensorboard: Log each epoch for TensorBoard, in the run's folder tensorboard.
        recipe: default, long, digits, photos, paper or a TOML file.
        epochs: In place of the recipe's.
        minutes: Train for this long, in place of a number of epochs.
        batch_size: In place of the recipe's; over all processes together.
        learning_rate: In place of the recipe's.
        patience: Stop once this many epochs in a row have not improved on validation.
        settings: Any key of the recipe, as KEY=VALUE: --set augmentation.flip=true. Repeatable.
        option: An option of the model, as KEY=VALUE: --option iterations=1. Repeatable.
        dims: 1 for signals, 2 for images (the default), 3 for volumes.
        image_size: A side or a length, HEIGHTxWIDTH, or DEPTHxHEIGHTxWIDTH.
            By default the images' own, up to 224.
        fit: How images of other proportions are resized. By default stretch; content finds the
            ink and centres it, as in MNIST.
        pixel_range: The raw values of black and white in arrays. By default measured.
        channels_last: The layout of arrays whose shape leaves it open.
        label_column: The heading of a table's labels.
        split_column: The heading of a table's splits, or of a flag that marks validation rows.
        group_column: The heading of a table's patients or objects. None lies in two splits.
        group_folders: Likewise for folders CLASS/PATIENT/.
        skip_damaged: Go on without pictures that cannot be read.
        multi_label: Whether an image has any number of labels. By default the labels decide.
        device: cpu, cuda, cuda:1, mps and so on.
        precision: float32, bfloat16 or float16.
        backend: The kernels that the layers run on.
        checkpoint_seconds: The longest time between checkpoints.
    """
    data_options = {
        "image_size": None if image_size is None else values.image_size(image_size),
        "dims": dims,
        "fit": fit,
        "pixel_range": pixel_range,
        "channels_last": channels_last,
        "label_column": label_column,
        "split_column": split_column,
        "group_column": group_column,
        "group_folders": group_folders or None,
        "skip_damaged": skip_damaged or None,
        "multi_label": multi_label,
    }
    with _stopping_politely(out):
        from torchcaps import training
        from torchcaps.training.validation import headline

        run = training.train(
            model,
            data,
            out=out,
            recipe=recipe,
            epochs=epochs,
            minutes=minutes,
            batch_size=batch_size,
            learning_rate=learning_rate,
            settings=values.assignments("--set", settings),
            options=values.model_options(model, "--option", option),
            data_options={key: value for key, value in data_options.items() if value is not None},
            seed=seed,
            init=init,
            resume=resume,
            overwrite=overwrite,
            device=device,
            precision=precision,
            backend=backend,
            checkpoint_seconds=checkpoint_seconds,
            backbone=backbone,
            unfreeze=unfreeze,
            patience=patience,
            callbacks=[training.TensorBoard()] if tensorboard else [],
        )
    if not is_later_process():
        kept = run.training["kept_epoch"]
        figure = "".join(f": {headline(line)}" for line in run.metrics if line["epoch"] == kept)
        show(f"{run.path} holds the {run.model} of epoch {kept}{figure}")


@contextmanager
def _stopping_politely(out: Path) -> Iterator[None]:
    def terminate(number: int, _: object) -> None:
        raise SystemExit(128 + number)

    on_main_thread = threading.current_thread() is threading.main_thread()
    former = signal.signal(signal.SIGTERM, terminate) if on_main_thread else None
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        if not is_later_process():
            tell(f"Stopped. The same command with --resume continues {out}.")
        raise
    finally:
        if former is not None:
            signal.signal(signal.SIGTERM, former)
