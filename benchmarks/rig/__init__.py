"""Counts what replica recovery asks of a large job, on one machine. See `python -m benchmarks.rig -h`.

Real: the agents, the stores, `Checkpointer` and `ReplicaGroup`, and every socket between them.
Stand-ins: a rank is a thread that trains a few kilobytes (`trainer`), in a world that `stand_ins` plays.

    sandbox    the namespaces that a job runs in
    job        starts a job's processes, and takes them through the phases
    processes  forks them, and asks each for its counts; `services` and `trainer` are what they run
    thrift     the few constants that are changed to make them fit
    wiretap    counts connections, requests and bytes, from the packets on the rig's own loopback
    report     tables and targets
    fitting    carries the counts to larger jobs, and `publishing` gives them to `mithril plan`
"""
