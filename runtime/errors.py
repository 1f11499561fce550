"""The errors that tgd raises. Each message names the host, the device and the operation where there is one."""


class Error(Exception):
    """The base of all of tgd's own errors."""


class HostLost(Error):
    """A daemon could not be reached, fell silent, or was restarted."""


class AuthError(Error):
    """A daemon did not admit this client."""


class ProtocolError(Error):
    """The other side sent something that this side cannot accept."""


class OutOfMemory(Error):
    """A device cannot hold a buffer."""


class CompileError(Error):
    """A driver refused a program's source."""


class CacheError(CompileError):
    """The folder for built code cannot be written."""


class KernelOptError(Error):
    """An option does not apply to a kernel."""


class CaptureError(Error):
    """A function did something that a captured graph cannot repeat."""


class DeviceError(Error):
    """A device refused a command, or its engine crashed."""


class FormatError(Error):
    """A file or a model is damaged, or of a kind that tgd does not read."""
