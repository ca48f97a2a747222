"""`isolation="process"`: the attempt starts a warden, which starts the child that runs the body."""
