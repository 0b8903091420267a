"""Changes that keep a file's syntax whole. Changed bytes seldom get past a library's decoder."""

import json
import tomllib

import tomli_w

_NUMBERS = [0, 1, -1, 2, 7, 400, 1001, 2**31, 2**63, 2**64, 10**400, 0.5, 1e-320, 1e308, -1e308]
_TEXTS = ["", " ", "a" * 300, "\0", "\ud800", "\u202e", "../x", "=1", "<b>", "0" * 64, "AA=="]
_TEXTS += ["0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59"]
_DTYPES = ["BF16", "BOOL", "C64", "F4", "F8_E4M3", "F8_E8M0", "F16", "F32", "F64", "I32", "U8"]
_OTHERS = [None, True, False, [], {}, [[]], [0], {"": 0}]
# Among them the ends of a varint, and the high bytes of infinity and NaN.
_BYTES = [bytes([each]) for each in b'\x00\x01\x7b\x7c\x7f\x80\xff",;\t\n ']
_DEEP = "\u0001deep"


def mutate(data, syntax, rng):
    """Without a syntax, or where the change cannot be written in it, a byte changes in place."""
    try:
        if syntax == "json":
            return _nested(json.dumps(_changed(json.loads(data), rng)))
        if syntax == "toml":
            return _nested(tomli_w.dumps(_changed(tomllib.loads(data.decode()), rng)))
        if syntax == "safetensors":
            end = 8 + int.from_bytes(data[:8], "little")
            header = json.dumps(_changed(json.loads(data[8:end]), rng)).encode()
            return len(header).to_bytes(8, "little") + header + data[end:]
    except (ValueError, TypeError, IndexError, RecursionError):
        pass
    at = rng.randrange(len(data) or 1)
    return data[:at] + rng.choice([*_BYTES, rng.randbytes(1)]) + data[at + 1 :]


def _changed(tree, rng):
    places = list(_places(tree))
    for _ in range(rng.choice([1, 1, 1, 2])):
        (parent, key), (other_parent, other_key) = rng.choice(places), rng.choice(places)
        value, other = parent[key], json.loads(json.dumps(other_parent[other_key]))
        alike = _NUMBERS if isinstance(value, int | float) else _TEXTS
        alike = _DTYPES if key == "dtype" and value in _DTYPES else alike
        move = rng.randrange(8)
        if move == 0:
            del parent[key]
            break
        if move == 1 and isinstance(parent, list):
            parent.append(other if rng.random() < 0.3 else value)
        elif move == 2:
            parent[key] = other
        elif move == 3:
            parent[key] = rng.choice([*_OTHERS, *_NUMBERS, *_TEXTS, _DEEP])
        elif isinstance(value, list):
            parent[key] = rng.choice([value[:1], value[:-1], value[::-1], value * 2, []])
        else:
            parent[key] = rng.choice(alike)
    return tree


def _places(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from _places(node[key])


def _nested(text):
    """Deeper than Python's limit on recursion, which no writer could go to."""
    return text.replace(json.dumps(_DEEP), "[" * 2000 + "]" * 2000).encode()
