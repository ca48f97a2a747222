"""What a job is: its record, its transitions, its policy and its errors. Nothing here does I/O."""
