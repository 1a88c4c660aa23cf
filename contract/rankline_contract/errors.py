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


class NotPromotedError(RanklineError):
    """A release was published, and did not go live. The command line exits with code 3."""

    def __init__(self, release: int, reasons: list[str], advice: str) -> None:
        super().__init__(release, reasons, advice)
        self.release, self.reasons = release, reasons

    def __str__(self) -> str:
        listed = "".join(f"\n- {reason}" for reason in self.reasons)
        return f"Published release {self.release}, and did not promote it:{listed}\n{self.args[2]}"


class ServingError(RanklineError):
    """A server cannot start or cannot be reached."""


class ScoreError(ServingError):
    """A model gave a score that is not finite. Other requests of the same batch may be sound."""

    def __init__(
        self, message: str = "The model gave a score that is not a finite number."
    ) -> None:
        super().__init__(message)
