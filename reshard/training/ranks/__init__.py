"""What the ranks of a process group do together: take turns at calls, agree, and give each other their tiles."""
