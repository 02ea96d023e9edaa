"""Reads a request's form or JSON. FastAPI's own parsing cannot accept both on the same route."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any, TypeVar, get_origin

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Json, ValidationError
from starlette.exceptions import HTTPException

from tern.web.schema import MAX_UPLOAD_BYTES

Body = TypeVar("Body", bound=BaseModel)


def is_json(request: Request) -> bool:
    return request.headers.get("content-type", "").partition(";")[0].strip().lower() == "application/json"


async def read_json(request: Request, schema: type[Body]) -> Body:
    try:
        body = schema.model_validate_json(await request.body(), strict=True)
    except ValidationError as error:
        raise RequestValidationError(error.errors()) from None
    request.state.body = body  # by which `error_response` tells paths that the client sent from the server's own
    return body


@asynccontextmanager
async def reading_form(request: Request, schema: type[Body]) -> AsyncIterator[Body]:
    """The form's files are open within the block."""
    try:
        form = await request.form(max_part_size=MAX_UPLOAD_BYTES)
    except (HTTPException, ValueError) as error:
        if isinstance(error, HTTPException) and error.status_code == 413:
            raise
        raise HTTPException(400, "The form cannot be read. Send it as `curl -F photo=@FILE` does.") from None
    try:
        lists = {
            name
            for name, field in schema.model_fields.items()
            if get_origin(field.annotation) is list and Json not in field.metadata
        }
        for name in form:
            if name not in lists and len(form.getlist(name)) > 1:
                raise HTTPException(422, f"`{name}` is given more than once. Give one.")
        try:
            body = schema.model_validate({name: form.getlist(name) if name in lists else form[name] for name in form})
        except ValidationError as error:
            raise RequestValidationError(error.errors()) from None
        request.state.body = body
        yield body
    finally:
        await form.close()


def openapi_body(form: type[BaseModel], json: type[BaseModel] | None = None) -> dict[str, Any]:
    """The body's part of a route's OpenAPI description."""
    schemas = {"multipart/form-data": form, "application/json": json}
    content = {media_type: {"schema": _whole_schema(schema)} for media_type, schema in schemas.items() if schema}
    return {"requestBody": {"required": True, "content": content}}


def _whole_schema(model: type[BaseModel]) -> dict[str, Any]:
    """The JSON schema with nested models written out. Within the description, a `$ref` to its `$defs` leads nowhere."""
    schema = model.model_json_schema()
    definitions = {f"#/$defs/{name}": definition for name, definition in schema.pop("$defs", {}).items()}

    def resolved(node: Any) -> Any:
        if isinstance(node, list):
            return [resolved(element) for element in node]
        if not isinstance(node, dict):
            return node
        if "$ref" in node:
            return resolved(definitions[node["$ref"]])
        return {key: resolved(value) for key, value in node.items()}

    return resolved(schema)
