"""The errors that tgd raises. Each message names the host, the device and the operation where there is one."""


class Error(Exception):
    """The base of all of tgd's own errors."""


class HostLost(Error):
    """A host could not be reached, fell silent, or was restarted."""


class AuthError(Error):
    """A host did not admit this client: its invitation is missing, wrong or revoked, or the host is full."""


class ProtocolError(Error):
    """A client or a host sent a message that the other cannot accept, as when their versions are too far apart."""


class OutOfMemory(Error):
    """A device has no room for a buffer. It is raised by the first read that depends on that buffer."""


class CompileError(Error):
    """A device could not build a program's source. The message has the compiler's log."""


class CacheError(CompileError):
    """The folder for built code cannot be written."""


class KernelOptError(Error):
    """An optimisation (an `Opt`) does not apply to a kernel."""


class CaptureError(Error):
    """A function under `tgd.jit` did something that a replay cannot repeat, such as reading a tensor's value."""


class DeviceError(Error):
    """A device refused a command, or its engine crashed."""


class FormatError(Error):
    """A file or a model is damaged, or of a kind that tgd does not read."""
