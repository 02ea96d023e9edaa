"""Turns every exception into an HTTP error, whose JSON `detail` is readable and reveals no server path."""

import logging
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException

from tern.errors import TernError, describe_error
from tern.index.databases.errors import UNAVAILABLE, DatabaseError
from tern.index.snapshot_base import NotIndexed
from tern.web.schema import escaped

log = logging.getLogger(__name__)

HANDLED_ERRORS = (TernError, RequestValidationError, HTTPException, Exception)
KEY_REFUSAL = (  # a status, a detail and headers
    401,
    "The key is missing or wrong. Send the header `Authorization: Bearer KEY`.",
    {"WWW-Authenticate": "Bearer"},
)

_SEE_THE_LOG = "The server's log has the cause."
_FILE_PATH = re.compile(r"""(?<![^\s'"`(\[=])(?:~?/|\.\.?/|[A-Za-z]:\\|\\\\)[^\s'"`,;)]*[^\s'"`,;).:]""")
_ROUTING_ERRORS = {
    "Not Found": "There is nothing at this address. openapi.json lists the routes.",
    "Method Not Allowed": "This route does not take that method. openapi.json lists the routes.",
}
_VALIDATION_ERRORS = {  # keyed by a prefix of pydantic's error type; the first match wins
    "missing": "is missing",
    "extra_forbidden": "is not known to this route. Leave it out",
    "greater_than_equal": "must be at least {ge:,}",
    "less_than_equal": "must be at most {le:,}",
    "string_too_long": "must be at most {max_length:,} characters long",
    "string_too_short": "is empty",
    "string": "must be text",
    "too_long": "may have at most {max_length:,} values",
    "too_short": "is empty",
    "int": "must be a whole number",
    "float": "must be a number",
    "finite": "must be a finite number",
    "bool": "must be true or false",
    "literal": "must be {expected}",
    "list": "must be a list",
    "json": "is not valid JSON",
    "dict": "must be a JSON object",
    "model": "must be a JSON object",
    "is_instance": "must be a file, as `curl -F photo=@FILE` sends it",
    "value_error": "{error}",
}


def problem(status: int, detail: str, headers: Mapping[str, str] | None = None) -> JSONResponse:
    return JSONResponse({"detail": escaped(detail)}, status, headers)


async def error_response(request: Request, error: Exception) -> JSONResponse:
    if isinstance(error, RequestValidationError):
        return problem(422, " ".join(map(_describe_invalid, error.errors()[:5])))
    if isinstance(error, HTTPException):
        return problem(error.status_code, _ROUTING_ERRORS.get(error.detail, error.detail), error.headers)
    if not isinstance(error, TernError):
        return problem(500, f"The request failed. {_SEE_THE_LOG}")
    if isinstance(error, DatabaseError):
        log.warning("%s", error)
        return problem(503, UNAVAILABLE)
    # If the message names a path that the client did not send, the fault is the server's: log it, and hide the path.
    sent = [value for _, value in request.query_params.multi_items()] + [getattr(request.state, "body", "")]
    sent_text = " ".join(f"{value} {value!r}" for value in sent)
    if any(path not in sent_text for path in _FILE_PATH.findall(str(error))):
        log.warning("%s", error)
        return problem(503, f"The index or one of its models cannot be used. {_SEE_THE_LOG}")
    return problem(404 if isinstance(error, NotIndexed) else 400, str(error))


@contextmanager
def logged_as(status: int, summary: str, kind: type[Exception] = TernError) -> Iterator[None]:
    """Treat a `kind` or an OSError in the block as the server's fault: log it, and send the client only `summary`."""
    try:
        yield
    except (kind, OSError) as error:
        log.warning("%s", describe_error(error))
        raise HTTPException(status, f"{summary} {_SEE_THE_LOG}") from error


def _describe_invalid(fault: Mapping[str, Any]) -> str:
    names = [part for part in fault["loc"] if isinstance(part, str)]
    subject = f"`{names[-1].removesuffix('_')}`" if names else "The body"  # older FastAPI names `not` as `not_`
    if names and isinstance(fault["loc"][-1], int):
        subject = f"Each value of {subject}"
    elif len(fault["loc"]) > 2 and isinstance(fault["loc"][-2], int):  # a key of one object in a list
        subject = f"`{fault['loc'][-3]}[{fault['loc'][-2]}].{names[-1]}`"
    for error_type, wording in _VALIDATION_ERRORS.items():
        if fault["type"].startswith(error_type):
            return f"{subject} {wording.format_map(fault.get('ctx', {}))}."
    return f"{subject} is not valid."
