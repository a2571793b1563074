"""The hard cases that are written only after tuning has ended, from the parts in hard_parts.py."""

UNTUNED = {}
