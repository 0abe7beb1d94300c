"""The exceptions by which a subject gives an outcome other than `fail`."""


class Unsupported(Exception):
    """The subject does not offer what this case asks for. The message says why."""


class SetupError(Exception):
    """The case could not be run as asked, so its result would say nothing about the subject."""


class UsageError(Exception):
    """The command line is wrong. The message is one line, and names the cause and the remedy."""
