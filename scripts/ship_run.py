"""Copies a finished run into the package, as the weights `MODEL.DATA`.

The decoder is stored in float16, which halves it and changes no score.
"""

import argparse
import json
import shutil
from pathlib import Path

from torchcaps.checkpoint import layout, shipped


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", help="the public name of its data, such as mnist")
    given = parser.parse_args()
    record = json.loads((given.run / layout.RECORD).read_text(encoding="utf-8"))
    data = record["training"]["data"]
    data["source"] = given.data
    data["location"] = {"name": given.data}  # In place of a path on the machine that trained it.
    weights, _ = layout.read_tensors(given.run / layout.WEIGHTS)
    weights |= {name: each.half() for name, each in weights.items() if name.startswith("decoder.")}

    folder = shipped._FOLDER / f"{record['model']['name']}.{given.data}"
    folder.mkdir()  # Programs may rely on a name's weights, so none is replaced.
    (folder / layout.RECORD).write_text(json.dumps(record, indent=2) + "\n", encoding="utf-8")
    layout.write_tensors(folder / layout.WEIGHTS, weights, {})
    shutil.copy(given.run / layout.METRICS, folder)
    print(folder)


if __name__ == "__main__":
    main()
