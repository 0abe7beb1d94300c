"""The exceptions by which a subject gives a verdict other than `fail`."""


class Unsupported(Exception):
    """The subject does not offer what this case asks for. The message says why."""


class SetupError(Exception):
    """The case could not be run as asked, so its result would say nothing about the subject."""
