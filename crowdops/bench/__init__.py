"""Checks and times the operators beside their rivals, for `crowdops bench` and the repository's benchmarks."""
