"""Loops that are right, as the variants of `train`."""

from loop import EVERYTHING, Loop
from pipe import PIPELINE, Pipe
from registry import Registry

RIGHT = Registry()
train = RIGHT.train

RIGHT.add("manual-all-reduce", **EVERYTHING)(Loop)
RIGHT.add("pipeline", **PIPELINE)(Pipe)
