"""CPU seconds of each role, by term. `python -m benchmarks.rig --write` writes this file."""

MOST_RANKS_MEASURED = 128
CPU_SECONDS: dict[str, dict[str, dict[str, float]]] = {
    "step": {
        "store": {"1": 0.000218, "replicas": 6.12e-05},
        "coordinator's agent": {"1": 0.000625, "replicas": 0.000133},
        "other agent": {"1": 0.00203},
        "first rank": {"1": 0.00337},
        "replica's rank 0": {"1": 0.00375},
        "other rank": {"1": 0.00383},
        "spare's rank": {"1": 0.000402},
        "replica's stores": {"1": 0.000185, "replica_ranks": 6.91e-05},
    },
    "recovery": {
        "store": {"1": 0.00584, "ranks": 0.000201},
        "coordinator's agent": {"1": 0.0706},
        "other agent": {"1": 0.0387, "ranks": 0.000204, "replicas": 0.0021},
        "first rank": {"1": 0.0123, "ranks": 9.02e-05},
        "replica's rank 0": {"1": 0.0156},
        "other rank": {"1": 0.0119, "ranks": 6.62e-05},
        "spare's rank": {"1": 0.0156, "ranks": 0.000128},
        "replica's stores": {"replica_ranks": 0.00106},
    },
}
