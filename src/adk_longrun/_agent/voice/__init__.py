"""How a `JobAgent` follows its jobs in a live session, such as a voice call."""
