"""The order book: a small SQLite database, created with sample orders on first use."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

_SETUP = """
CREATE TABLE IF NOT EXISTS orders (
    id TEXT PRIMARY KEY, item TEXT, cents INTEGER, final_sale INTEGER, verified INTEGER DEFAULT 0
);
CREATE TABLE IF NOT EXISTS refunds (order_id TEXT PRIMARY KEY, cents INTEGER, allowed_by TEXT);
CREATE TABLE IF NOT EXISTS tickets (id INTEGER PRIMARY KEY, order_id TEXT, summary TEXT);
INSERT OR IGNORE INTO orders (id, item, cents, final_sale) VALUES
    ('A1001', 'headphones', 7999, 0),
    ('A1002', 'desk lamp', 3450, 0),
    ('A1003', 'gift card', 2500, 1),
    ('A1004', 'keyboard', 12900, 0);
"""


def clean_id(order_id: str) -> str:
    return str(order_id).strip().lstrip("#").upper()[:40]


@contextmanager
def _book() -> Iterator[sqlite3.Connection]:
    path = Path(os.environ.get("SUPPORT_DATABASE", "").strip() or ".adk/support.db").expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    with closing(sqlite3.connect(path, timeout=30)) as book, book:
        book.row_factory = sqlite3.Row
        book.executescript(_SETUP)
        yield book


def verify(order_id: str) -> dict[str, Any]:
    """Check an order, and record a pass where `refund` will look for it."""
    with _book() as book:
        order = book.execute("SELECT * FROM orders WHERE id = ?", [order_id]).fetchone()
        if order is None:
            return {"verified": False, "reason": f"there is no order {order_id}"}
        if order["final_sale"]:
            return {"verified": False, "reason": f"the {order['item']} was a final sale"}
        if book.execute("SELECT 1 FROM refunds WHERE order_id = ?", [order_id]).fetchone():
            return {"verified": False, "reason": f"order {order_id} has already been refunded"}
        book.execute("UPDATE orders SET verified = 1 WHERE id = ?", [order_id])
        return {"verified": True, "reason": f"the {order['item']} can be refunded"}


def refund(order_id: str, supervisor_approved: bool) -> dict[str, Any]:
    with _book() as book:
        order = book.execute("SELECT * FROM orders WHERE id = ?", [order_id]).fetchone()
        if order is None:
            return {"error": f"There is no order {order_id}."}
        if not (order["verified"] or supervisor_approved):
            return {"error": f"Order {order_id} is neither verified nor approved by a supervisor."}
        allowed_by = "verification" if order["verified"] else "supervisor"
        try:
            book.execute(
                "INSERT INTO refunds VALUES (?, ?, ?)", [order_id, order["cents"], allowed_by]
            )
        except sqlite3.IntegrityError:
            return {"error": f"Order {order_id} has already been refunded."}
        return {
            "refunded": f"${order['cents'] / 100:.2f}",
            "order_id": order_id,
            "item": order["item"],
        }


def open_ticket(order_id: str, summary: str) -> str:
    with _book() as book:
        row = book.execute(
            "INSERT INTO tickets (order_id, summary) VALUES (?, ?)", [order_id, str(summary)[:2000]]
        )
        return f"T-{row.lastrowid}"
