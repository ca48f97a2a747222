"""Turns due updates into ADK events, once each. `JobAgent` and `Harness` share all of it."""
