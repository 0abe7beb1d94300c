"""Starts, watches and ends the ranks of a group, on one machine or under torchrun. It knows nothing about subjects."""
