"""What the model reads: each request, with the updates quoted in it."""
