"""The error and the warning that speak to a user rather than to a programmer."""


class TorchcapsError(ValueError):
    """A mistake in a file, a run folder or a setting. The message names the cause.

    The command line prints it without a traceback.
    """


class TorchcapsWarning(UserWarning):
    """Something that works, but probably not as the user intends."""
