"""Benchmarks: `suites` tracks numbamm with asv, and `peers` times it beside other libraries."""
