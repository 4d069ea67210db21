"""Admission, scheduling, the caches and the step."""
