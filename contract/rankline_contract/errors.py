"""Errors that a user can act on. Each message names the cause and, where there is one, the fix."""


class RanklineError(Exception):
    """Base of every expected failure. The command line prints it and exits with code 2."""


class DataError(RanklineError):
    """An input file or table cannot be used."""


class ConfigError(RanklineError):
    """A recipe, setting or option is not valid."""


class StorageError(RanklineError):
    """A run or a release is missing, damaged or written by a newer version."""


class RequestError(RanklineError):
    """A recommendation request is malformed."""


class UnknownAttributeError(RequestError):
    """A request names an item attribute that is not known."""


class ServingError(RanklineError):
    """A server cannot start or cannot be reached."""
