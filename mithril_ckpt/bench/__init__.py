"""`mithril bench`: the engine beside other checkpointers and the machine's bare limits, in one run.

`runner` launches a `worker` process for each rank. A worker runs the `rows`, in which the `harness` times
`contenders` and `limits` in turn, and rank 0 sends the `results` back for `tables` and `chart`.
`frozen_rows` and `parity_row` compare the engine with itself, and take bytes from the kernel's `counters`.
`follow_row` times the readers of a running job.
"""
