"""What the OpenAPI description promises. It has the fields that are null unless something is wrong."""

_WITH_EVERY_DOCUMENT = (
    "/api/pools/{pool}",
    "/api/pools/{pool}/history",
    "/api/pools/{pool}/incidents",
    "/api/pools/{pool}/failback/preview",
    "/api/reload/preview",
)


def _promises(schema, path, schemas):
    """By their place in a document, since the names of the schemas are not promised."""
    if "$ref" in schema:
        schema = schemas[schema["$ref"].rpartition("/")[2]]
    yield from (f"{path} = {value}" for value in schema.get("enum", ()))
    for form in schema.get("anyOf", ()):
        yield from _promises(form, path, schemas)
    if isinstance(schema.get("items"), dict):
        yield from _promises(schema["items"], f"{path}[]", schemas)
    for name, part in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from _promises(part, f"{path}.{name}", schemas)


def described(description):
    """Every parameter and body, and the answers of the routes that between them have every document."""
    schemas, seen = description["components"]["schemas"], set()
    for route, methods in description["paths"].items():
        for method, operation in methods.items():
            if method == "parameters":
                continue
            documents = {"body": operation.get("requestBody", {})}
            if route in _WITH_EVERY_DOCUMENT:
                documents["answer"] = operation["responses"]["200"]
            for name, document in documents.items():
                for content in document.get("content", {}).values():
                    seen.update(_promises(content["schema"], f"{method} {route} {name}", schemas))
            seen.update(f"{method} {route} takes {each['name']}" for each in operation["parameters"])
    return seen
