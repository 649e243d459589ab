"""`stoker eval` and its suites, jobs with planted faults, and benchmarks."""
