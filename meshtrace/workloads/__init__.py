"""Jobs and programs, and how each becomes a Plan. A program is a job whose script we write."""
