"""Failures that are Triton's own, as opposed to those of one call or one release."""

from rankline_contract.errors import ServingError


class UnavailableError(ServingError):
    """Triton cannot be reached, does not answer, or lacks the model for now."""


class ControlClosedError(ServingError):
    """Triton does not let this client load or unload models."""
