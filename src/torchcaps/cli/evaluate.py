"""`torchcaps evaluate`."""

from json import dumps
from pathlib import Path
from typing import Literal

from torchcaps.cli import flags
from torchcaps.cli.figures import show_result
from torchcaps.cli.terminal import is_later_process, show
from torchcaps.messages import NOUNS


def evaluate(
    run: Path,
    /,
    *,
    data: str | None = None,
    split: Literal["train", "validation", "test", "all"] | None = None,
    json: bool = False,
    positive_class: str | None = None,
    batch_size: int = 128,
    device: str = "auto",
    precision: str = "float32",
    reading: flags.ReadingFlags = flags.READING,
) -> None:
    """Score a run on the test split of some data, else its validation split, else all of it.

    Cases that the weights were trained on are left out, with their copies and their groups. The
    flags for reading data are by default the run's.

    Args:
        run: A run folder, or shipped weights such as ar-capsnet-small.mnist.
        data: A file, a folder or a built-in name. By default what the run was trained on.
        split: Which cases to take. Only train and all score what the weights were trained on.
        json: Print one JSON object.
        positive_class: Of two classes, the one whose recall is the sensitivity.
        batch_size: The most inputs in one pass.
        device: cpu, cuda, cuda:1, mps and so on.
        precision: float32, bfloat16, float16 or auto.
    """
    if is_later_process():
        return
    from torchcaps import inference
    from torchcaps.checkpoint.record import read_record

    result = inference.evaluate(
        run,
        data,
        split=split,
        batch_size=batch_size,
        device=device,
        precision=precision,
        positive_class=positive_class,
        **reading.given(),
    )
    if json:
        print(dumps(result))
    else:
        if result["picked_weights"]:
            show("On the validation split, which picked the weights:")
        show_result(result, f"{NOUNS[read_record(run).preprocessing.dims]}s")
