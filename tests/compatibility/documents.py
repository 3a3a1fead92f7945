"""Turns JSON and metrics into the sets of names that released.json holds."""

from prometheus_client.parser import text_string_to_metric_families

# Alerts and dashboards select by the values of these labels.
_FIXED_LABELS = ("reason", "race", "result", "direction", "status")


def fields_of(value, path):
    """Each field's path, and then its path and type unless it is null."""
    yield path
    if isinstance(value, dict):
        for key, item in value.items():
            yield from fields_of(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from fields_of(item, f"{path}[]")
    elif value is not None:
        yield f"{path}: " + {bool: "boolean", str: "string"}.get(type(value), "number")


def metrics_of(text):
    """Each family with its type, and each series with the names of its labels."""
    for family in text_string_to_metric_families(text):
        yield f"{family.type} {family.name}"
        for sample in family.samples:
            fixed = [label for label in _FIXED_LABELS if label in sample.labels]
            yield from (f"{family.name} {label}={sample.labels[label]}" for label in fixed)
            yield f"{family.type} {sample.name}{{{','.join(sorted(sample.labels))}}}"
