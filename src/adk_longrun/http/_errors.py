"""Turns the library's errors into JSON responses."""

import logging
from collections.abc import AsyncIterator

from fastapi import HTTPException
from fastapi.exceptions import RequestValidationError
from starlette.requests import ClientDisconnect

from .. import InvalidAnswer, JobError, JobNotFound, StoreError
from .._core.text import one_line

logger = logging.getLogger("adk_longrun")


async def errors_as_json() -> AsyncIterator[None]:
    """A dependency, since a router cannot have exception handlers of its own."""
    try:
        yield
    except (HTTPException, RequestValidationError):
        raise
    except ClientDisconnect:
        raise HTTPException(400, "The request was cut off.") from None
    except JobNotFound as error:
        raise HTTPException(404, one_line(str(error))) from None
    except InvalidAnswer as error:
        raise HTTPException(422, one_line(str(error))) from None
    except JobError as error:
        raise HTTPException(409, one_line(str(error))) from None
    except StoreError as error:
        logger.error("A request failed: %s", error)  # It names the database, so it is not sent.
        raise HTTPException(503, "The job store is unavailable. Try again.") from None
    except Exception as error:
        logger.exception("A request failed.")
        cause = f"The request failed with {type(error).__name__}. The server's log has the rest."
        raise HTTPException(500, cause) from None
