"""What program did the user write? Only this package patches torch or uses its private names."""
