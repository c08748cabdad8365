"""Each module but `harness` has a `rows()` that yields measurements. See docs/performance.md."""
