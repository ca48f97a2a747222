"""The order book: a small SQLite database, created with sample orders on first use."""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from adk_longrun import JobError

_SETUP = """
CREATE TABLE IF NOT EXISTS orders (
    id TEXT PRIMARY KEY, item TEXT, cents INTEGER, final_sale INTEGER, verified INTEGER DEFAULT 0
);
CREATE TABLE IF NOT EXISTS refunds (order_id TEXT PRIMARY KEY, cents INTEGER, allowed_by TEXT);
CREATE TABLE IF NOT EXISTS tickets (id INTEGER PRIMARY KEY, order_id TEXT, summary TEXT);
CREATE TABLE IF NOT EXISTS reviews (order_id TEXT PRIMARY KEY, state TEXT);
CREATE TABLE IF NOT EXISTS owners (order_id TEXT, user_id TEXT, PRIMARY KEY (order_id, user_id));
INSERT OR IGNORE INTO orders (id, item, cents, final_sale) VALUES
    ('A1001', 'headphones', 7999, 0),
    ('A1002', 'desk lamp', 3450, 0),
    ('A1003', 'gift card', 2500, 1),
    ('A1004', 'keyboard', 12900, 0);
-- The demo's user has one id in `adk web` and on the page, one in `adk run` and one in `adk eval`.
INSERT OR IGNORE INTO owners SELECT orders.column1, users.column1
FROM (VALUES ('A1001'), ('A1002'), ('A1003'), ('A1004')) AS orders,
    (VALUES ('user'), ('test_user'), ('test_user_id')) AS users;
"""
_ORDER = """
SELECT *,
    EXISTS (SELECT 1 FROM refunds WHERE order_id = orders.id) AS refunded,
    (SELECT min(id) FROM tickets WHERE order_id = orders.id) AS ticket,
    (SELECT state FROM reviews WHERE order_id = orders.id) AS review
FROM orders WHERE id = ?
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
        book.execute("BEGIN IMMEDIATE")  # So nothing changes between a check and its write.
        yield book


def belongs_to(order_id: str, user_id: str) -> bool:
    with _book() as book:
        query = "SELECT 1 FROM owners WHERE order_id = ? AND user_id = ?"
        return book.execute(query, [order_id, user_id]).fetchone() is not None


def describe(order_id: str) -> dict[str, Any]:
    with _book() as book:
        order = _find(book, order_id)
    return {
        **_basics(order),
        "final_sale": bool(order["final_sale"]),
        "is_refunded": bool(order["refunded"]),
        "denied": order["review"] == "denied",
        "ticket": order["ticket"] and f"T-{order['ticket']}",
    }


def verify(order_id: str) -> dict[str, Any]:
    """Check an order, and record a pass where `refund` will look for it."""
    with _book() as book:
        try:
            order = _unsettled(book, order_id)
        except JobError as error:
            return {"verified": False, "reason": str(error)}
        if order["final_sale"]:
            return {"verified": False, "reason": f"The {order['item']} was a final sale."}
        book.execute("UPDATE orders SET verified = 1 WHERE id = ?", [order_id])
        return {"verified": True, "reason": f"The {order['item']} can be refunded."}


def note_review(order_id: str, *, denied: bool, on_record: bool) -> None:
    """Copy what the job store knows of supervisors' tasks, since it may be pruned later.

    A task that was pruned before its answer was copied may have been a denial. It is `lost`.
    """
    with _book() as book:
        if denied:
            book.execute("REPLACE INTO reviews VALUES (?, 'denied')", [order_id])
        elif not on_record:
            lose = "UPDATE reviews SET state = 'lost' WHERE order_id = ? AND state = 'asked'"
            book.execute(lose, [order_id])


def refer(order_id: str) -> str:
    """Record that a supervisor is asked. Returns what they need to know of the order."""
    with _book() as book:
        order = _unsettled(book, order_id)
        book.execute("INSERT OR IGNORE INTO reviews VALUES (?, 'asked')", [order_id])
    sale = "a final sale" if order["final_sale"] else "not a final sale"
    return "{item}, {amount}, ".format(**_basics(order)) + sale


def refund(order_id: str, supervisor_approved: bool) -> dict[str, Any]:
    with _book() as book:
        order = _unsettled(book, order_id)
        if order["review"] == "lost" and not supervisor_approved:
            raise JobError(f"The supervisor's answer on order {order_id} is gone. Ask again.")
        if not (order["verified"] or supervisor_approved):
            raise JobError(f"Order {order_id} is neither verified nor approved by a supervisor.")
        allowed_by = "verification" if order["verified"] else "supervisor"
        book.execute("INSERT INTO refunds VALUES (?, ?, ?)", [order_id, order["cents"], allowed_by])
    return {"refunded": _basics(order)["amount"], "order_id": order_id, "item": order["item"]}


def open_ticket(order_id: str, summary: str) -> dict[str, Any]:
    with _book() as book:
        if ticket := _find(book, order_id)["ticket"]:
            return {"ticket": f"T-{ticket}", "already_open": True}
        row = book.execute(
            "INSERT INTO tickets (order_id, summary) VALUES (?, ?)", [order_id, str(summary)[:2000]]
        )
        return {"ticket": f"T-{row.lastrowid}"}


def _find(book: sqlite3.Connection, order_id: str) -> sqlite3.Row:
    order: sqlite3.Row | None = book.execute(_ORDER, [order_id]).fetchone()
    if order is None:
        raise JobError(f"There is no order {order_id}.")
    return order


def _unsettled(book: sqlite3.Connection, order_id: str) -> sqlite3.Row:
    order = _find(book, order_id)
    if order["refunded"]:
        raise JobError(f"Order {order_id} has already been refunded.")
    if order["review"] == "denied":
        raise JobError(f"A supervisor has denied the refund of order {order_id}.")
    return order


def _basics(order: sqlite3.Row) -> dict[str, str]:
    return {
        "order_id": order["id"],
        "item": order["item"],
        "amount": f"${order['cents'] / 100:.2f}",
    }
