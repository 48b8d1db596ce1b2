"""Every operator, module and network beside every rival and its floor. See docs/benchmarks.md."""
