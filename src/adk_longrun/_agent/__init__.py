"""`JobAgent`, and how it follows its jobs in an open run."""
