"""What a job is: its record, its moves, its policy and its errors. Nothing here does I/O."""
