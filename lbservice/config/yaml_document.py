"""Parses YAML as kubectl reads a kubeconfig, within the limits on a document's structure."""

import re
from collections.abc import Iterable
from typing import Any

import yaml

from lbservice.base.documents import parse_json
from lbservice.base.errors import BadInput
from lbservice.base.text import printable
from lbservice.config.structure import MAX_DEPTH, MAX_ITEMS, TOO_DEEP, TOO_MANY_ITEMS, check_json_structure

_MAX_EXPANDED_TEXT = 2 * 1024 * 1024


class _Typed(yaml.constructor.SafeConstructor, yaml.resolver.Resolver):
    """Gives numbers, booleans and nulls their types, which ``_Loader`` does not."""

    def construct_object(self, node: Any, deep: bool = False) -> Any:
        if isinstance(node, yaml.ScalarNode) and not node.style:
            tag = self.resolve(yaml.ScalarNode, node.value, (True, False))  # type: ignore[no-untyped-call]
            if tag.endswith((":null", ":bool", ":int", ":float")):
                node = yaml.ScalarNode(tag, node.value)
        return super().construct_object(node, deep)


# Without libyaml, PyYAML is about ten times slower.
class _Loader(getattr(yaml, "CBaseLoader", yaml.BaseLoader)):  # type: ignore[misc]
    """Keeps every scalar as text, so that a context named ``no`` or a token of digits stays what it is."""

    def construct_scalar(self, node: Any) -> Any:
        is_null = not node.style and node.value.lower() in ("", "~", "null")
        return None if is_null else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """With YAML's merge key, which kubectl follows."""
        table = super().construct_mapping(node, deep)
        for key, value in node.value:
            if key.value == "extension":
                # It goes to a plugin as it is, so its numbers and booleans must stay so.
                table["extension"] = _Typed().construct_document(value)
        merged = table.pop("<<", [])
        others = merged if isinstance(merged, list) else [merged]
        layers = [*(other for other in reversed(others) if isinstance(other, dict)), table]
        return {key: value for layer in layers for key, value in layer.items()}


def parse_yaml(text: str) -> object:
    """The one document in the text."""
    # kubectl, too, gives JSON to a parser of its own: YAML's refuses JSON's escapes for emoji.
    if re.match(r'\s*\{\s*"', text):
        check_json_structure(text)
        return parse_json(text, "it")
    # YAML forbids tabs that an editor leaves at a line's end.
    lines = "\n".join(line.rstrip() for line in text.split("\n"))
    try:
        _check_structure(yaml.parse(lines, _Loader))
        documents = [document for document in yaml.load_all(lines, _Loader) if document]
    except yaml.MarkedYAMLError as error:
        # The error's own text quotes the line, which may hold a key.
        line = error.problem_mark.line if error.problem_mark else 0
        is_tabbed = any(row.lstrip(" ").startswith("\t") for row in lines.split("\n")[line : line + 1])
        problem = f"not valid YAML at line {line + 1}: {printable(error.problem or '', 100)}"
        raise BadInput(problem, "indent with spaces, not tabs" if is_tabbed else "") from None
    except (yaml.YAMLError, ValueError):
        raise BadInput("not valid YAML") from None
    if len(documents) != 1:
        raise BadInput("it holds several YAML documents" if documents else "it is empty")
    return documents[0]


def _check_structure(events: Iterable[Any]) -> None:
    """Applies the limits before anything is built. An alias counts as all that it stands for."""
    items = characters = 0
    # For each anchor: its items, its characters and its depth.
    anchors: dict[str | None, tuple[int, int, int]] = {}
    # For each open collection: its anchor, and the two counts before it.
    opened: list[tuple[str | None, int, int]] = []
    deepest = [0]
    for event in events:
        size = (0, 0, 0)
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, items, characters))
            deepest.append(0)
            size = (1, 0, 0)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, items_before, characters_before = opened.pop()
            size = (0, 0, deepest.pop() + 1)
            anchors[anchor] = (items - items_before, characters - characters_before, size[2])
        elif isinstance(event, yaml.ScalarEvent):
            size = anchors[event.anchor] = (1, len(event.value), 0)
        elif isinstance(event, yaml.AliasEvent):
            # The parser reports one that is undefined, or inside its own anchor.
            size = anchors.get(event.anchor, (1, 0, 0))
        items, characters, deepest[-1] = items + size[0], characters + size[1], max(deepest[-1], size[2])
        if len(opened) + size[2] > MAX_DEPTH:
            raise BadInput(TOO_DEEP)
        if items > MAX_ITEMS:
            raise BadInput(TOO_MANY_ITEMS)
        if characters > _MAX_EXPANDED_TEXT:
            raise BadInput(f"its aliases stand for more than the limit of {_MAX_EXPANDED_TEXT // 1024:,} KiB")
