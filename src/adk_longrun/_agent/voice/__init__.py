"""How a `JobAgent` follows its jobs on a live call."""
