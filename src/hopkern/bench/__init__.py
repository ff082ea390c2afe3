"""The benchmark behind `hopkern bench`. The command line is its only public interface.

A workload file turns a shape into a `Case`: inputs, providers and a float64 check. `sweep` sends
each shape to a worker process, where `measure` checks the providers and `timer` times them.
`report`, `plots` and `files` present the resulting rows.
"""
