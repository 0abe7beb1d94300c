"""Checks across machines, under torchrun. docs/several-machines.md describes the parts."""
