"""A video service that takes two seconds, and then sends its signed webhook twice."""

import asyncio
import json
import secrets
from datetime import UTC, datetime

import httpx
from fastapi import BackgroundTasks, FastAPI
from standardwebhooks import Webhook

SECRET = secrets.token_bytes(32)

app = FastAPI()
videos: dict[str, dict[str, str]] = {}


@app.put("/videos/{key}")
async def submit(key: str, order: dict[str, str], later: BackgroundTasks) -> dict[str, str]:
    if key not in videos:
        videos[key] = {"id": key, "state": "rendering"}
        later.add_task(_render, key, order["webhook"])
    return videos[key]


@app.get("/videos/{key}")
async def look(key: str) -> dict[str, str]:
    return videos[key]


@app.delete("/videos/{key}")
async def cancel(key: str) -> None:
    videos[key]["state"] = "cancelled"


async def _render(key: str, webhook: str) -> None:
    await asyncio.sleep(2)
    videos[key] |= {"state": "ready", "file": "sunrise.mp4"}
    body, now = json.dumps({"id": key}), datetime.now(UTC)
    headers = {
        "webhook-id": key,
        "webhook-timestamp": str(int(now.timestamp())),
        "webhook-signature": Webhook(SECRET).sign(key, now, body),
    }
    async with httpx.AsyncClient() as client:
        for _ in range(2):
            await client.post(webhook, content=body, headers=headers)
