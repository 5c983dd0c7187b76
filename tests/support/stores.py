"""A store's stream, gathered for comparison."""


def read_range(store, key, offset, scratch):
    return b"".join(map(bytes, store.stream(key, offset, scratch, 1)))
