"""The strings that ADK uses and does not export."""

from typing import Any

#: The calls that ADK makes itself, to ask the client for something.
CONFIRMATION = "adk_request_confirmation"
CREDENTIAL = "adk_request_credential"
INPUT = "adk_request_input"
CLIENT_REQUESTS = (CONFIRMATION, CREDENTIAL, INPUT)

TRANSFER = "transfer_to_agent"

#: The error codes of a reply with nothing in it, and of a run that was stopped.
NO_CONTENT = "MODEL_RETURNED_NO_CONTENT"
ABORTED = "INVOCATION_ABORTED"


def call_behind(request: dict[str, Any]) -> str | None:
    """From the args of a request for a confirmation or a credential: the id of the waiting call."""
    match request:
        case {"originalFunctionCall": {"id": str(id)}} | {"functionCallId": str(id)}:
            return id
    return None
