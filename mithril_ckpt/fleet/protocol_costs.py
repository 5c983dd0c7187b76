"""CPU seconds of each role, by term. `python -m benchmarks.rig --write` writes this file."""

MOST_RANKS_MEASURED = 512
CPU_SECONDS: dict[str, dict[str, dict[str, float]]] = {
    "step": {
        "store": {"1": 0.000275, "replicas": 4.45e-05},
        "coordinator's agent": {"1": 0.000417},
        "other agent": {"1": 0.00225},
        "first rank": {"1": 0.00407},
        "replica's rank 0": {"1": 0.00444},
        "other rank": {"1": 0.00461},
        "spare's rank": {"1": 0.000455},
        "replica's stores": {"1": 0.000216, "replica_ranks": 6.24e-05},
    },
    "recovery": {
        "store": {"1": 0.0159, "ranks": 4.26e-05, "replica_ranks": 0.000318},
        "coordinator's agent": {"1": 0.0891, "ranks": 9.95e-05},
        "other agent": {"1": 0.0894},
        "first rank": {"1": 0.014, "ranks": 2.32e-05},
        "replica's rank 0": {"1": 0.0187},
        "other rank": {"1": 0.0187},
        "spare's rank": {"1": 0.0358, "replicas^2": 2.69e-05},
        "replica's stores": {"ranks": 4.05e-05, "replica_ranks": 0.000865},
    },
}
