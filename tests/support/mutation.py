"""Generates and mutates JSON values, for input errors that a type checker cannot detect."""

import copy

from hypothesis import strategies as st

EDGE_VALUES = [
    None,
    True,
    "",
    "x",
    "\ud800",
    "\0",
    -1,
    0,
    1,
    0.5,
    199_999,
    10**11,
    10**40,
    1e308,
    float("nan"),
    float("inf"),
]
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda children: st.lists(children, max_size=2) | st.dictionaries(st.text(max_size=3), children, max_size=2),
    max_leaves=4,
)


def mutate_documents(documents, rng, mutation_count):
    """Return a copy of `documents` in which `mutation_count` values, at any depth, are replaced.

    A replacement is an edge value, an empty container, or another value from `documents`.
    """
    documents = copy.deepcopy(documents)
    locations = list(_iter_locations(documents))
    for _ in range(mutation_count):
        container, key = rng.choice(locations)
        donor, donor_key = rng.choice(locations)
        same_key_values = (other[key] for other, other_key in locations if other_key == key)
        scalars = [value for value in same_key_values if not isinstance(value, dict | list)]
        container[key] = copy.deepcopy(rng.choice([*EDGE_VALUES, [], {}, [{}], donor[donor_key], *scalars[:12]]))
    return documents


def _iter_locations(node):
    """Yield (container, key or index) for every value nested in `node`."""
    if isinstance(node, dict | list):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield node, key
            yield from _iter_locations(child)
