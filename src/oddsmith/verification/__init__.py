"""Checks outputs that someone says a model gave. docs/verify.md is the manual."""

from oddsmith.verification.report import Verification
from oddsmith.verification.run import verify

__all__ = ["Verification", "verify"]
