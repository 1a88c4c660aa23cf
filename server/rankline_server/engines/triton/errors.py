"""Failures of Triton that callers treat apart from an error in one call or one release."""

from rankline_contract.errors import ServingError


class UnavailableError(ServingError):
    """Triton cannot be reached, does not answer, or lacks the model for now."""


class TooLargeError(ServingError):
    """A proxy, or the server, takes no call of this size."""


class ControlClosedError(ServingError):
    """Triton does not let this client load or unload models."""
