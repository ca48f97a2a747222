"""Gemini's batch routes, with canned answers. A batch is done at its second check."""

from typing import Any

from fastapi import FastAPI

app = FastAPI()
_batch: dict[str, int] = {}


@app.post("/{version}/models/{model}:batchGenerateContent")
async def create(model: str, body: dict[str, Any]) -> dict[str, Any]:
    _batch.update(size=len(body["batch"]["inputConfig"]["requests"]["requests"]), checks=0)
    return {"name": "batches/mock", "metadata": {"state": "BATCH_STATE_PENDING"}}


@app.get("/{version}/batches/mock")
async def get() -> dict[str, Any]:
    _batch["checks"] += 1
    if _batch["checks"] < 2:
        return {"name": "batches/mock", "metadata": {"state": "BATCH_STATE_RUNNING"}}
    answer = {"response": {"candidates": [{"content": {"parts": [{"text": "A canned answer."}]}}]}}
    output = {"inlinedResponses": {"inlinedResponses": [answer] * _batch["size"]}}
    return {
        "name": "batches/mock",
        "metadata": {"state": "BATCH_STATE_SUCCEEDED", "output": output},
    }


@app.post("/{version}/batches/mock:cancel")
async def cancel() -> dict[str, Any]:
    return {}
