"""CPU seconds of each role, by term. `python -m benchmarks.rig --write` writes this file."""

MOST_RANKS_MEASURED = 64
CPU_SECONDS: dict[str, dict[str, dict[str, float]]] = {
    "step": {
        "store": {"1": 0.00215, "ranks": 0.000178},
        "coordinator's agent": {"1": 2.17e-06},
        "other agent": {"replicas": 3.07e-05},
        "first rank": {"1": 0.00961},
        "replica's rank 0": {"1": 0.0109},
        "other rank": {"1": 0.0122},
        "spare's rank": {"1": 0.00138},
    },
    "recovery": {
        "store": {"1": 0.0204, "ranks": 0.000684},
        "coordinator's agent": {"1": 0.117},
        "other agent": {"ranks": 0.00421},
        "first rank": {"1": 0.0497},
        "replica's rank 0": {"1": 0.00269},
        "other rank": {"1": 0.0495},
        "spare's rank": {"1": 0.0733},
        "replica's stores": {"1": 0.0322},
    },
}
