"""Errors that the user can fix. Each message is one line: the cause, then the remedy."""


class RingletError(Exception):
    """The base of every error that the command line prints without a traceback."""


class ModelError(RingletError):
    """The model is missing, damaged, or of a kind that Ringlet cannot run."""


class InputError(RingletError, ValueError):
    """A prompt, message or option cannot be used."""


class ContextError(InputError):
    """A prompt exceeds the context. The server uses each API's own wording, which agents act on."""

    tokens: int
    context: int


class DeviceError(RingletError):
    """The device is unusable, or has too little memory."""


class DeviceMemoryError(DeviceError):
    """The memory budget does not fit. The router then unloads another model, and tries again."""
