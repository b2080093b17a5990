"""These benchmarks measure agents that work in a shell: what their episodes cost, and what they learn."""
