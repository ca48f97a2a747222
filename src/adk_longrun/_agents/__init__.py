"""What users put in their agents: `JobAgent`, `Harness`, the tools and the decorators."""
