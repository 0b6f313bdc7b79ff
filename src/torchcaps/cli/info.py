"""`torchcaps info`."""

from json import dumps

from torchcaps.cli.terminal import show


def info(*, json: bool = False) -> None:
    """Show versions, the device, the models, the routings and the back ends.

    Args:
        json: Print one JSON object.
    """
    from torchcaps import training

    facts = training.info()
    if json:
        print(dumps(facts))
        return
    backends = facts.pop("backends")
    for name, value in facts.items():
        show(f"{name}: {', '.join(value) if isinstance(value, list) else value}")
    show("back ends:")
    for name, backend in backends.items():
        state = "available" if backend["available"] else f"not available: {backend['reason']}"
        if backend.get("instruction_set"):
            state += f", instruction set {backend['instruction_set']}"
        show(f"  {name}: {state}")
