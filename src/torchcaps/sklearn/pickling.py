"""What a pickle needs beside an estimator's parameters, to work in another process."""

import pickle
from contextlib import suppress
from functools import partial

from joblib import wrap_non_picklable_objects

from torchcaps.models import list_models, register_model
from torchcaps.models.registry import model_entry


def packed_registration(name: object) -> bytes | None:
    """A user's registration, with the code of a function that no import would find."""
    if not isinstance(name, str) or name not in list_models() or model_entry(name).built_in:
        return None
    entry = model_entry(name)
    build = entry.build.args[0] if isinstance(entry.build, partial) else entry.build
    # Where this fails, the name alone still serves any process that registers it.
    with suppress(pickle.PicklingError, TypeError):
        # In a lambda, since joblib would replace a class by a wrapper.
        code = wrap_non_picklable_objects(lambda: build, keep_wrapper=False)
        return pickle.dumps((code, entry.title, entry.recipes))
    return None


def restore_registration(name: str, packed: bytes | None) -> None:
    """Registers the network again, unless this process has one of that name."""
    if packed is not None and name not in list_models():
        code, title, recipes = pickle.loads(packed)
        register_model(name, title=title, recipes=recipes)(code())
