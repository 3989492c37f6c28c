"""The YAML reader. It rejects a file whose aliases or nesting would exhaust memory or the stack."""

import os
from typing import Any, NamedTuple

import yaml

from latentvla_jax.utils.errors import InputError
from latentvla_jax.utils.files import read_file

MAX_YAML_BYTES = 16 << 20
_MAX_DEPTH = 64
_MAX_NODE_COUNT = 500_000  # NAVSIM's largest split lists about 105,000 tokens and logs.
_MAX_ALIASED_SIZE = 1 << 20  # The nodes and characters that all aliases together may add.
_MAX_INTEGER_CHARACTERS = 1000  # Converting a base-60 integer (1:2:3) takes quadratic time.


def read_yaml(path: str | os.PathLike, max_bytes: int = MAX_YAML_BYTES, typed: bool = True) -> Any:
    """Returns the parsed YAML file. Errors omit `path`, so call this inside `add_error_context`.

    Args:
        typed: whether numbers, booleans, dates and nulls are converted. Otherwise every scalar is a string.
    """
    content = read_file(path, max_bytes)
    try:
        return yaml.load(content, _TypedLoader if typed else _StringLoader)
    except InputError:
        raise
    except (yaml.YAMLError, ValueError, LookupError, AttributeError, OverflowError) as error:
        # PyYAML raises the built-in errors for a value that does not match its tag, such as `!!bool maybe`.
        raise InputError(f"The file is not valid YAML: {error}") from error


class _Extent(NamedTuple):
    """The size (nodes plus characters) and the depth of a node after its aliases are expanded."""

    size: int
    depth: int


class _BoundedComposer(yaml.composer.Composer):
    """Builds the node graph, in which an alias is only a reference, and checks the limits before any value exists."""

    def compose_document(self) -> Any:
        self._extents: dict[yaml.Node, _Extent] = {}
        self._current_depth = self._aliased_size = 0
        return super().compose_document()

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()  # type: ignore[attr-defined]
        location = f"Line {event.start_mark.line + 1}"
        self._current_depth += 1
        _check_depth(self._current_depth, location)
        node: Any = super().compose_node(parent, index)
        self._current_depth -= 1
        if not isinstance(event, yaml.AliasEvent):
            self._extents[node] = self._measure_node(node, location)
        elif node in self._extents:
            self._aliased_size += self._extents[node].size
        else:
            raise InputError(f"{location}: The alias *{event.anchor} refers to a value that contains it.")
        _check_depth(self._extents[node].depth, location)
        if self._aliased_size > _MAX_ALIASED_SIZE:
            raise InputError(f"{location}: The aliases expand to more than {_MAX_ALIASED_SIZE:,} characters.")
        if len(self._extents) > _MAX_NODE_COUNT:
            raise InputError(f"The file has more than {_MAX_NODE_COUNT:,} values.")
        return node

    def _measure_node(self, node: yaml.Node, location: str) -> _Extent:
        if isinstance(node, yaml.ScalarNode):
            if node.tag.endswith(":int") and len(node.value) > _MAX_INTEGER_CHARACTERS:
                raise InputError(f"{location}: An integer has more than {_MAX_INTEGER_CHARACTERS:,} characters.")
            return _Extent(1 + len(node.value), 1)
        children = node.value
        if isinstance(node, yaml.MappingNode):
            _check_unique_keys(node)
            children = [child for pair in node.value for child in pair]
        extents = [self._extents[child] for child in children]
        return _Extent(1 + sum(size for size, _ in extents), 1 + max((depth for _, depth in extents), default=0))


class _TypedLoader(_BoundedComposer, yaml.SafeLoader):
    pass


class _StringLoader(_BoundedComposer, yaml.BaseLoader):
    pass


def _check_depth(depth: int, location: str) -> None:
    if depth > _MAX_DEPTH:
        raise InputError(f"{location}: Values are nested more than {_MAX_DEPTH} levels deep.")


def _check_unique_keys(mapping: yaml.MappingNode) -> None:
    """Raises for a duplicate key, whose earlier value PyYAML would discard."""
    names = set()
    for key, _ in mapping.value:
        if isinstance(key, yaml.ScalarNode) and key.value != "<<":
            if key.value in names:
                raise InputError(f"Line {key.start_mark.line + 1}: The key {key.value!r:.80} occurs twice.")
            names.add(key.value)
