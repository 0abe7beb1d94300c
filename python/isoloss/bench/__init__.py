"""The side-by-side benchmarks of `isoloss bench`."""
