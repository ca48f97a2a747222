"""What users put in their agents: the decorators, `background`, and the tools for jobs."""
