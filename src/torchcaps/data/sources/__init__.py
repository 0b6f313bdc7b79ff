"""Layouts. Each is one function from a `Listing` to manifests, in any file of this package."""

import pkgutil
from importlib import import_module

for _file in pkgutil.iter_modules(__path__):
    import_module(f"{__name__}.{_file.name}")
