"""Writes a script that shows a failure without isoloss.

The script is put together from the very source that the check ran, cut down to the one case, so it cannot drift from
the adapter.
"""
