"""Drives a loss function for the kernel suite."""
