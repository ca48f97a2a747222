"""The body's side of a job. Nothing here touches the store, so all of it can run in a child."""
