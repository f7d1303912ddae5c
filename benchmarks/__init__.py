"""Measurements, each run as `python -m benchmarks.NAME` on an idle machine. docs/benchmarks.md has the figures."""
