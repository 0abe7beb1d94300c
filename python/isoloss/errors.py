"""The exceptions that give a subject an outcome other than `fail`."""


class Unsupported(Exception):
    """The subject does not offer what this case asks for. The message says why."""


class SetupError(Exception):
    """The case could not be run as asked, so its result would say nothing about the subject."""


class UsageError(Exception):
    """The command line is wrong. The message is one line, and names the cause and the remedy."""


class LoadError(Exception):
    """A subject cannot be loaded. The status is "usage" if the command line is wrong, and otherwise "error"."""

    def __init__(self, status: str, message: str, details: str = "") -> None:
        super().__init__(message)
        self.status, self.message, self.details = status, message, details
