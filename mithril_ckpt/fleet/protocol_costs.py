"""CPU seconds of each role, by term. `python -m benchmarks.rig --write` writes this file."""

MOST_RANKS_MEASURED = 512
CPU_SECONDS: dict[str, dict[str, dict[str, float]]] = {
    "step": {
        "store": {"1": 6.66e-05, "ranks": 5.84e-07, "replicas": 5.21e-05},
        "coordinator's agent": {"1": 6.53e-05, "replicas": 5.29e-05},
        "other agent": {"1": 0.00254},
        "first rank": {"1": 0.00405},
        "replica's rank 0": {"1": 0.00465},
        "other rank": {"1": 0.00461},
        "spare's rank": {"1": 0.000402},
        "replica's stores": {"1": 0.000269, "replica_ranks": 6.67e-05},
    },
    "recovery": {
        "store": {"1": 0.0109, "ranks": 7.8e-05, "replica_ranks": 0.00025},
        "coordinator's agent": {"1": 0.13},
        "other agent": {"1": 0.101},
        "first rank": {"1": 0.0266},
        "replica's rank 0": {"1": 0.0216},
        "other rank": {"1": 0.023},
        "spare's rank": {"1": 0.0308, "replicas": 0.00119},
        "replica's stores": {"ranks": 5.61e-05, "replica_ranks": 0.000768},
    },
}
