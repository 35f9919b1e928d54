"""The errors that users are meant to read."""


class MetaFunError(ValueError):
    """Bad input. The message is one line that names the cause and the remedy."""


class Diverged(MetaFunError):
    """Training met a non-finite loss, gradient or weight."""


class RunBusy(MetaFunError):
    """Another process is training in the run directory."""


class Interrupted(KeyboardInterrupt):
    """Training saved and stopped, on a signal or after `max_minutes`. The same call resumes it."""
