"""What the probe adds under `isoloss vary`. Unlike the rest, it changes the run, so that runs can be compared."""
