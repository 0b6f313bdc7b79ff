"""Routing algorithms by name."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar, get_args

from torchcaps import plugins
from torchcaps.errors import TorchcapsError
from torchcaps.nn.routing.base import Loss, RoutingAlgorithm

_Routing = TypeVar("_Routing", bound=type[RoutingAlgorithm])

_routings: dict[str, type[RoutingAlgorithm]] = {}


def register_routing(name: str) -> Callable[[_Routing], _Routing]:
    """A class decorator that lets every layer and model take `routing=name`.

    Raises:
        TorchcapsError: Another class has the name. Running the same definition again replaces it.
    """
    if not isinstance(name, str) or not name:
        raise TypeError(f'expected a name, as in @register_routing("mine"), received {name!r}')

    def register(routing: _Routing) -> _Routing:
        if not (isinstance(routing, type) and issubclass(routing, RoutingAlgorithm)):
            raise TypeError(
                f"routing {name!r}: expected a subclass of RoutingAlgorithm, received {routing!r}"
            )
        if routing.loss not in get_args(Loss):
            raise TorchcapsError(
                f"routing {name!r}: expected a loss among {', '.join(get_args(Loss))}, "
                f"received {routing.loss!r}"
            )
        taken = _routings.get(name, routing)
        if not _same_definition(taken, routing):
            raise TorchcapsError(
                f"the routing name {name!r} is taken by {taken.__module__}.{taken.__qualname__}"
            )
        routing.name, _routings[name] = name, routing
        return routing

    return register


def list_routings() -> list[str]:
    """The names that `routing=` takes.

    Examples:
        >>> {"dynamic", "em"} <= set(list_routings())
        True
    """
    plugins.load_entry_points()
    return sorted(_routings)


def create_routing(name: str, /, **options: Any) -> RoutingAlgorithm:
    """Builds the routing of this name, for one layer.

    Raises:
        TorchcapsError: The name is unknown, or the routing lacks one of the options.

    Examples:
        >>> create_routing("em", iterations=2)
        EMRouting(iterations=2)
    """
    if name not in _routings and name not in list_routings():
        raise TorchcapsError(
            f"unknown routing {name!r}: expected one of {', '.join(list_routings())}. For your "
            "own, import the file that registers it; on the command line, with --import FILE"
        )
    routing = _routings[name]
    known = (
        {}
        if routing.__init__ is RoutingAlgorithm.__init__
        else inspect.signature(routing).parameters
    )
    takes_any = any(option.kind is option.VAR_KEYWORD for option in known.values())
    if not takes_any and (lacking := [option for option in options if option not in known]):
        has = f"its options are {', '.join(known)}" if known else "it has none"
        raise TorchcapsError(f"the routing {name!r} has no option {lacking[0]!r}: {has}")
    instance = routing(**options)
    instance.name = name
    return instance


def _same_definition(old: type[RoutingAlgorithm], new: type[RoutingAlgorithm]) -> bool:
    """A notebook's cell keeps its module's name, and a file that is run again keeps its path."""
    old_file, new_file = (inspect.getfile(inspect.unwrap(each.forward)) for each in (old, new))
    same_place = old.__module__ == new.__module__ or old_file == new_file
    return old.__qualname__ == new.__qualname__ and same_place
