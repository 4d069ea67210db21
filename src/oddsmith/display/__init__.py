"""Tokens shaded by surprise, for terminals, notebooks and pages."""
