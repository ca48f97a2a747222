"""Serves a harness's conversations from your own FastAPI app."""

from ._routes import router

__all__ = ["router"]
