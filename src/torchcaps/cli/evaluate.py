"""`torchcaps evaluate`."""

from json import dumps
from pathlib import Path

from torchcaps.cli import flags
from torchcaps.cli.figures import show_result
from torchcaps.cli.terminal import is_later_process
from torchcaps.messages import NOUNS


def evaluate(
    run: Path,
    /,
    *,
    data: str | None = None,
    json: bool = False,
    positive_class: str | None = None,
    batch_size: int = 128,
    device: str = "auto",
    precision: str = "float32",
    reading: flags.ReadingFlags = flags.READING,
) -> None:
    """Score a run on the test split of some data, or on all of it if there is none.

    The flags for reading data are by default the run's.

    Args:
        run: A run folder, or shipped weights such as ar-capsnet-small.mnist.
        data: A file, a folder or a built-in name. By default what the run was trained on.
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
        batch_size=batch_size,
        device=device,
        precision=precision,
        positive_class=positive_class,
        **reading.given(),
    )
    if json:
        print(dumps(result))
    else:
        show_result(result, f"{NOUNS[read_record(run).preprocessing.dims]}s")
